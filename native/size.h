/* A lower bound of a value's msgpack size, computed without allocating. */
#ifndef SHADOWCAP_SIZE_H
#define SHADOWCAP_SIZE_H

/* begin cffi */
/* Adds estimate_size() to an imported module, and returns 0. */
int sc_size_export(const char *module_name);
/* end cffi */

#endif
