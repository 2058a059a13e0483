/* Replaces functions in the import tables of loaded ELF objects. */
#ifndef SHADOWCAP_REBIND_H
#define SHADOWCAP_REBIND_H

#if defined(__linux__) && defined(__LP64__) && (defined(__x86_64__) || defined(__aarch64__))
#define SC_CAN_REBIND 1

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *name;
    void *original, *stub;
} sc_import;

/* Sets each slot to its stub or its original, in the objects that are not in that state yet.
 * `imports` is sorted by name. Returns false if a slot of any loaded object could not be set,
 * or if an object bypasses its imports. */
bool sc_rebind(const sc_import *imports, size_t count, bool is_bound);

/* Returns the entry of `imports` that has this name, or NULL. */
const sc_import *sc_find_import(const sc_import *imports, size_t count, const char *name);

/* Copies the path of the object that contains `address`. The main program's is empty. */
void sc_get_object_path(const void *address, char *path, size_t size);

#endif
#endif
