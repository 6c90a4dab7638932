/* Declares the all-to-all-v of serialized objects, each of which is a list of buffers. */
#pragma once

#include "collective.h"

/* `given` lists this rank's serialized objects: one for each rank, one for all ranks (`same_for_all`), or none if it
 * does not send. `sender` is the only rank that sends, and `receiver` the only one that receives; either may be
 * EVERYONE. Returns the objects received, each as a list of bytearrays, or None if the signatures differ. */
PyObject *alltoallv_objects(ChannelHandle *handle, uint64_t signature, PyObject *given,
                            bool same_for_all, int sender, int receiver);
