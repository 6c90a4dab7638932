/* Exchanges serialized objects in one all-to-all-v: the fast path of compat/mpi/object_collectives.py.
 * An object travels as a stream of bytes: the number of its buffers, and then each buffer's length and bytes. */
#include "mpi_objects.h"

#include "mpi_buffers.h"

typedef struct {
    enum { COUNT, LENGTH, BUFFER, COMPLETE } stage;
    Span unfilled; /* the memory that the current stage has yet to fill */
    uint64_t count, length;
    PyObject *buffers;
} Reader;

/* Passes the next bytes of a stream to its reader. Returns false if it has raised an error. */
static bool feed(Reader *reader, const char *data, size_t bytes) {
    while (reader->stage != COMPLETE) {
        const size_t length = min_size(reader->unfilled.size, bytes);
        if (length) copy_bytes(reader->unfilled.data, data, length), data += length, bytes -= length;
        reader->unfilled = (Span){reader->unfilled.data + length, reader->unfilled.size - length};
        if (reader->unfilled.size) break;
        if (reader->stage == LENGTH) {
            PyObject *buffer = new_buffer(reader->length);
            if (!append_new(reader->buffers, buffer)) return false;
            reader->stage = BUFFER, reader->unfilled = (Span){PyByteArray_AsString(buffer), reader->length};
        } else {
            reader->stage = (uint64_t)PyList_Size(reader->buffers) == reader->count ? COMPLETE : LENGTH;
            reader->unfilled = (Span){(char *)&reader->length, sizeof reader->length};
        }
    }
    return true;
}

/* Returns an object's stream as spans, which the caller frees. The buffers must outlive them. */
static Span *lay_out_object(PyObject *buffers, size_t *bytes) {
    if (!PyList_CheckExact(buffers)) return value_error("a serialized object is a list"), NULL;
    const size_t count = (size_t)PyList_Size(buffers);
    Span *spans = PyMem_Malloc((1 + 2 * count) * sizeof(Span) + (1 + count) * sizeof(uint64_t));
    if (!spans) return PyErr_NoMemory(), NULL;
    uint64_t *numbers = (uint64_t *)(spans + 1 + 2 * count);
    numbers[0] = count, spans[0] = (Span){(char *)numbers, sizeof *numbers};
    *bytes = (1 + count) * sizeof *numbers;
    for (size_t at = 1; at <= count; at++) {
        if (!span_of_bytes(PyList_GetItem(buffers, (Py_ssize_t)at - 1), &spans[2 * at])) return PyMem_Free(spans), NULL;
        *bytes += numbers[at] = spans[2 * at].size;
        spans[2 * at - 1] = (Span){(char *)&numbers[at], sizeof *numbers};
    }
    return spans;
}

static bool copy_own(Reader *reader, Cursor cursor, size_t bytes) {
    for (Span piece; bytes; bytes -= piece.size)
        if (piece = cursor_next(&cursor, bytes), !feed(reader, piece.data, piece.size)) return false;
    return true;
}

static Status exchange_and_read(ChannelHandle *handle, Alltoallv *streams, Reader *readers) {
    Channel *channel = &handle->channel;
    Status status;
    do {
        WITHOUT_GIL(handle, status, channel_alltoallv_step(channel, streams));
        if (status != DONE) return status;
        handle->state = BUSY; /* Allocating may run the garbage collector, whose finalisers could use the channel. */
        for (int rank = 0; rank < channel->size; rank++)
            if (rank != channel->rank && readers[rank].buffers &&
                !feed(&readers[rank], channel_received_block(channel, streams, rank), streams->block_bytes))
                return handle->state = BROKEN, ABORTED;
        handle->state = READY;
    } while (streams->moved < streams->longest);
    return DONE;
}

PyObject *alltoallv_objects(ChannelHandle *handle, uint64_t signature, PyObject *given,
                            bool same_for_all, int sender, int receiver) {
    const int me = handle->channel.rank, size = handle->channel.size;
    const int count = sender != EVERYONE && sender != me ? 0 : same_for_all ? 1 : size;
    if (!PyList_CheckExact(given) || PyList_Size(given) != count) return value_error("the objects do not fit the call");
    Alltoallv streams; /* no initialisers: they would clear the streams of all possible ranks */
    Reader readers[MAX_RANKS];
    Span *layouts[MAX_RANKS];
    size_t lengths[MAX_RANKS];
    streams.signature = signature, streams.same_for_all = same_for_all, streams.checksum = streams.moved = 0;

    int laid_out = 0;
    while (laid_out < count &&
           (layouts[laid_out] = lay_out_object(PyList_GetItem(given, laid_out), &lengths[laid_out]))) laid_out++;
    PyObject *received = laid_out == count ? PyList_New(0) : NULL;
    for (int rank = 0; received && rank < size; rank++) {
        const bool sends = count && (receiver == EVERYONE || receiver == rank);
        streams.cursors[rank] = (Cursor){sends ? layouts[rank % count] : NULL, 0};
        streams.lengths[rank] = sends ? lengths[rank % count] : 0;
        readers[rank] = (Reader){COUNT, {(char *)&readers[rank].count, sizeof(uint64_t)}, 0, 0, NULL};
        const bool receives = (sender == EVERYONE || sender == rank) && (receiver == EVERYONE || receiver == me);
        if (receives && !append_new(received, readers[rank].buffers = PyList_New(0))) Py_CLEAR(received);
    }
    if (received) {
        const Cursor own = streams.cursors[me];
        const size_t own_bytes = streams.lengths[me];
        Status status = exchange_and_read(handle, &streams, readers);
        if (status != DONE || !copy_own(&readers[me], own, own_bytes)) Py_CLEAR(received);
        if (status == MISMATCH) received = Py_NewRef(Py_None);
    }
    while (laid_out) PyMem_Free(layouts[--laid_out]);
    return received;
}
