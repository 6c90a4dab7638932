/* In a stream a parcel is the number of its parts, and then each one's length and bytes. */
#include "mpi_objects.h"

#include "mpi_buffers.h"

typedef struct {
    enum { COUNT, LENGTH, PART, WHOLE } stage;
    Span gap; /* the rest of that stage */
    uint64_t count, length;
    PyObject *parts;
} Reader;

/* Returns false if it has raised. */
static bool feed(Reader *reader, const char *data, size_t bytes) {
    while (reader->stage != WHOLE) {
        const size_t length = least(reader->gap.size, bytes);
        if (length) copy_bytes(reader->gap.data, data, length), data += length, bytes -= length;
        reader->gap = (Span){reader->gap.data + length, reader->gap.size - length};
        if (reader->gap.size) break;
        if (reader->stage == LENGTH) {
            PyObject *part = new_part(reader->length);
            if (!keep(reader->parts, part)) return false;
            reader->stage = PART, reader->gap = (Span){PyByteArray_AsString(part), reader->length};
        } else {
            reader->stage = (uint64_t)PyList_Size(reader->parts) == reader->count ? WHOLE : LENGTH;
            reader->gap = (Span){(char *)&reader->length, sizeof reader->length};
        }
    }
    return true;
}

/* Its spans, with the numbers behind them, for the caller to free. The parts must outlive them. */
static Span *lay_out_parcel(PyObject *parts, size_t *bytes) {
    if (!PyList_CheckExact(parts)) return refuse("a parcel is a list"), NULL;
    const size_t count = (size_t)PyList_Size(parts);
    Span *spans = PyMem_Malloc((1 + 2 * count) * sizeof(Span) + (1 + count) * sizeof(uint64_t));
    if (!spans) return PyErr_NoMemory(), NULL;
    uint64_t *numbers = (uint64_t *)(spans + 1 + 2 * count);
    numbers[0] = count, spans[0] = (Span){(char *)numbers, sizeof *numbers};
    *bytes = (1 + count) * sizeof *numbers;
    for (size_t at = 1; at <= count; at++) {
        if (!span_of_bytes(PyList_GetItem(parts, (Py_ssize_t)at - 1), &spans[2 * at])) return PyMem_Free(spans), NULL;
        *bytes += numbers[at] = spans[2 * at].size;
        spans[2 * at - 1] = (Span){(char *)&numbers[at], sizeof *numbers};
    }
    return spans;
}

static bool copy_own(Reader *reader, Cursor cursor, size_t bytes) {
    for (Span piece; bytes; bytes -= piece.size)
        if (piece = take(&cursor, bytes), !feed(reader, piece.data, piece.size)) return false;
    return true;
}

static Status deal_and_read(Handle *handle, Deal *deal, Reader *readers) {
    Channel *channel = &handle->channel;
    Status status;
    do {
        WITHOUT_GIL(handle, status, channel_deal_step(channel, deal));
        if (status != DONE) return status;
        handle->state = BUSY; /* allocating may run the collector, and so any code */
        for (int rank = 0; rank < channel->size; rank++)
            if (rank != channel->rank && readers[rank].parts && !feed(&readers[rank], channel_dealt(channel, deal, rank), deal->room))
                return handle->state = BROKEN, ABORTED;
        handle->state = READY;
    } while (deal->dealt < deal->longest);
    return DONE;
}

PyObject *deal_parcels(Handle *handle, uint64_t signature, PyObject *given, bool is_one_for_all, int sender, int receiver) {
    const int me = handle->channel.rank, size = handle->channel.size;
    const int count = sender != EVERYONE && sender != me ? 0 : is_one_for_all ? 1 : size;
    if (!PyList_CheckExact(given) || PyList_Size(given) != count) return refuse("the parcels do not fit the call");
    Deal deal; /* no initialisers: they would clear the streams of all possible ranks */
    Reader readers[MAX_RANKS];
    Span *layouts[MAX_RANKS];
    size_t lengths[MAX_RANKS];
    deal.signature = signature, deal.is_one_for_all = is_one_for_all, deal.balance = deal.dealt = 0;

    int laid_out = 0;
    while (laid_out < count && (layouts[laid_out] = lay_out_parcel(PyList_GetItem(given, laid_out), &lengths[laid_out]))) laid_out++;
    PyObject *received = laid_out == count ? PyList_New(0) : NULL;
    for (int rank = 0; received && rank < size; rank++) {
        const bool sends = count && (receiver == EVERYONE || receiver == rank);
        deal.cursors[rank] = (Cursor){sends ? layouts[rank % count] : NULL, 0};
        deal.lengths[rank] = sends ? lengths[rank % count] : 0;
        readers[rank] = (Reader){COUNT, {(char *)&readers[rank].count, sizeof(uint64_t)}, 0, 0, NULL};
        const bool receives = (sender == EVERYONE || sender == rank) && (receiver == EVERYONE || receiver == me);
        if (receives && !keep(received, readers[rank].parts = PyList_New(0))) Py_CLEAR(received);
    }
    if (received) {
        const Cursor own = deal.cursors[me];
        const size_t own_bytes = deal.lengths[me];
        Status status = deal_and_read(handle, &deal, readers);
        if (status != DONE || !copy_own(&readers[me], own, own_bytes)) Py_CLEAR(received);
        if (status == MISMATCH) received = Py_NewRef(Py_None);
    }
    while (laid_out) PyMem_Free(layouts[--laid_out]);
    return received;
}
