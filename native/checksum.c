#include "checksum.h"

#define OFFSET_BASIS UINT64_C(0xcbf29ce484222325)
#define PRIME UINT64_C(0x100000001b3)

uint64_t sc_fnv1a(const char *data, size_t size) {
    uint64_t hash = OFFSET_BASIS;
    for (size_t index = 0; index < size; index++)
        hash = (hash ^ (unsigned char)data[index]) * PRIME;
    return hash;
}
