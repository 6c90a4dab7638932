/* Declares enough of DLPack's binary interface, version 1, to read and create torch's tensors without its headers.
 * The structs are DLDataType, DLTensor, DLManagedTensorVersioned and DLPackExchangeAPI, with shorter names. */
#pragma once

#include <stdint.h>

#define DLPACK_CAPSULE "dlpack_exchange_api"
#define DLPACK_MAJOR 1
#define DLPACK_CPU 1

enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_COMPLEX = 5, DLPACK_BOOL = 6 };

typedef struct {
    uint8_t kind, bits;
    uint16_t lanes;
} Dtype;

typedef struct {
    char *data;
    int32_t device, device_index;
    int32_t ndim;
    Dtype dtype;
    int64_t *shape, *strides; /* in elements */
    uint64_t offset;          /* from `data`, in bytes */
} Layout;

typedef struct Managed {
    uint32_t major, minor;
    void *context;
    void (*release)(struct Managed *);
    uint64_t flags;
    Layout layout;
} Managed;

/* Each function returns 0 on success. On failure it has raised a Python exception. */
typedef struct {
    uint32_t major, minor;
    void *older_table, *allocate, *export_managed;
    int (*to_tensor)(Managed *managed, void **tensor);
    int (*get_layout)(void *tensor, Layout *layout); /* The layout is valid until Python code runs. */
} ExchangeTable;
