/* Declares what the fast path of MPI's messages uses of the class `Matcher`. */
#pragma once

#include "matching.h"

typedef struct Matcher Matcher;

#define HEADER_BYTES 48 /* to reserve in front of a framed payload */
#define NEVER SIZE_MAX  /* as `ack_from` */

/* These four do the work of the methods of the same names. An int result is 1, 0, or -1 on an error. */
PyObject *matcher_send(Matcher *self, Key to, Span *framed, size_t ack_from);
bool matcher_post(Matcher *self, Request *request);
int matcher_wait(Matcher *self, Request *request, int64_t nanoseconds);
PyObject *matcher_put_back(Matcher *self, PyObject *request);

/* Reads the rings until an envelope for `key` is kept, or to their end if `key` is NULL. Returns whether one is. */
int matcher_read(Matcher *self, const Key *key);
