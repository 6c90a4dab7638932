/* Dealing pickles: the native path of compat/mpi/object_collectives.py. A parcel is a list of parts. */
#pragma once

#include "collective.h"

/* `given` is a list of this rank's parcels: one for each rank, one for all, or none. Only `sender`
 * sends, and only to `receiver`, unless they are EVERYONE. Returns the list of the parcels that have
 * come, in bytearrays; or else None if the signatures differ. */
PyObject *alltoallv_objects(ChannelHandle *handle, uint64_t signature, PyObject *given, bool same_for_all, int sender, int receiver);
