/* The checksum of a shadow run's frames. */
#ifndef SHADOWCAP_CHECKSUM_H
#define SHADOWCAP_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* begin cffi */
/* 64-bit FNV-1a. */
uint64_t sc_fnv1a(const char *data, size_t size);
/* end cffi */

#endif
