#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "rebind.h"

#ifdef SC_CAN_REBIND
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __x86_64__
enum { JUMP_SLOT = R_X86_64_JUMP_SLOT, GLOBAL_DATA = R_X86_64_GLOB_DAT, POINTER = R_X86_64_64 };
#else
enum { JUMP_SLOT = R_AARCH64_JUMP_SLOT, GLOBAL_DATA = R_AARCH64_GLOB_DAT, POINTER = R_AARCH64_ABS64 };
#endif

#define GO_NOTE "\4\0\0\0Go\0" /* the type of a build ID, and the padded owner */

typedef const struct dl_phdr_info object;

/* One pass over the loader's list of objects. */
typedef struct {
    const sc_import *imports;
    size_t import_count;
    bool is_bound, has_failed;
    unsigned long long load_count, unload_count;
    size_t object_count, skipped_count, slot_index;
} pass;

typedef struct {
    void **address;
    const sc_import *import;
    size_t object_index;
    bool is_variable;
} import_slot;

/* The slots of the first `object_count` objects, in order. A scan of the relocations is too slow for each session. */
static struct {
    import_slot *slots;
    size_t slot_count, object_count;
    unsigned long long unload_count;
    bool is_incomplete;
} cache;

static pass last_pass;
static pthread_mutex_t last_pass_mutex = PTHREAD_MUTEX_INITIALIZER;

static const Elf64_Phdr *find_segment(object *library, uint32_t type, const void *address) {
    for (const Elf64_Phdr *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++)
        if (segment->p_type == type &&
            (!address || (uintptr_t)address - library->dlpi_addr - segment->p_vaddr < segment->p_memsz))
            return segment;
    return NULL;
}

/* Sets the slots of one object. The loader has made the whole pages of its RELRO segment read-only. */
static bool write_slots(object *library, const import_slot *slot, size_t count, bool is_bound) {
    const Elf64_Phdr *relro = find_segment(library, PT_GNU_RELRO, NULL);
    uintptr_t page_mask = -(uintptr_t)sysconf(_SC_PAGESIZE), start = relro ? library->dlpi_addr + relro->p_vaddr : 0;
    uintptr_t end = relro ? (start + relro->p_memsz) & page_mask : 0, writable_start = end;
    bool is_complete = true;
    for (; count; count--, slot++) {
        uintptr_t address = (uintptr_t)slot->address, page = address & page_mask;
        if ((*slot->address == slot->import->stub) == is_bound) continue;
        /* The program may have assigned another function to a variable, as to SQLite's table of system calls. */
        if (is_bound && slot->is_variable && *slot->address != slot->import->original) continue;
        if (address >= start && address < writable_start) {
            if (mprotect((void *)page, end - page, PROT_READ | PROT_WRITE)) {
                is_complete = false;
                continue;
            }
            writable_start = page;
        }
        __atomic_store_n(slot->address, is_bound ? slot->import->stub : slot->import->original, __ATOMIC_RELEASE);
    }
    if (writable_start < end) mprotect((void *)writable_start, end - writable_start, PROT_READ);
    return is_complete;
}

static bool add_slot(object *library, import_slot slot) {
    const Elf64_Phdr *segment = find_segment(library, PT_LOAD, slot.address);
    import_slot *slots = segment && segment->p_flags & PF_W ? realloc(cache.slots, (cache.slot_count + 1) * sizeof slot) : NULL;
    if (!slots) return false;
    cache.slots = slots;
    cache.slots[cache.slot_count++] = slot;
    return true;
}

static int compare_name(const void *name, const void *entry) { return strcmp(name, ((const sc_import *)entry)->name); }

const sc_import *sc_find_import(const sc_import *imports, size_t count, const char *name) {
    return bsearch(name, imports, count, sizeof *imports, compare_name);
}

/* glibc has relocated the addresses in the dynamic section, and musl has not. */
static const void *get_address(object *library, uintptr_t value) {
    return (const void *)(value < library->dlpi_addr ? library->dlpi_addr + value : value);
}

/* Go code makes system calls without the C library. Its linker leaves a note whose owner is "Go". */
static bool has_go_code(object *library) {
    for (const Elf64_Phdr *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++) {
        const char *notes = (const char *)(library->dlpi_addr + segment->p_vaddr);
        if (segment->p_type == PT_NOTE && find_segment(library, PT_LOAD, notes) &&
            memmem(notes, segment->p_memsz, GO_NOTE, sizeof GO_NOTE))
            return true;
    }
    return false;
}

/* Adds the object's slots to the cache. */
static void scan_object(object *library, const pass *state) {
    const Elf64_Phdr *dynamic = find_segment(library, PT_DYNAMIC, NULL);
    /* The stubs reach the originals through this object's own imports. */
    if (!dynamic || find_segment(library, PT_LOAD, &last_pass)) return;
    cache.is_incomplete |= has_go_code(library);
    uintptr_t tags[DT_NUM] = {0}, relative_size = 0;
    for (const Elf64_Dyn *entry = (const void *)(library->dlpi_addr + dynamic->p_vaddr); entry->d_tag; entry++) {
        if (entry->d_tag > 0 && entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
        if (entry->d_tag == DT_RELACOUNT) relative_size = entry->d_un.d_val * sizeof(Elf64_Rela);
    }
    /* The relocations that name no symbol come first, and are most of them. */
    tags[DT_RELA] += relative_size;
    tags[DT_RELASZ] -= relative_size;
    const Elf64_Sym *symbols = get_address(library, tags[DT_SYMTAB]);
    const char *names = get_address(library, tags[DT_STRTAB]), *path = library->dlpi_name;
    /* The stub of vfork() calls the slower fork(). `subprocess` is guarded in Python, so it keeps vfork(). */
    bool keeps_vfork = !*path || strstr(path, "/libpython") || strstr(path, "/_posixsubprocess.");
    const int tables[2][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (int table = 0; table < 2; table++) {
        const Elf64_Rela *relocation = get_address(library, tags[tables[table][0]]);
        for (size_t remaining = tags[tables[table][1]] / sizeof *relocation; remaining; remaining--, relocation++) {
            uint32_t type = ELF64_R_TYPE(relocation->r_info);
            if ((type != JUMP_SLOT && type != GLOBAL_DATA && type != POINTER) || relocation->r_addend) continue;
            const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(relocation->r_info)];
            if (symbol->st_shndx != SHN_UNDEF) continue;
            const sc_import *import = sc_find_import(state->imports, state->import_count, names + symbol->st_name);
            if (!import || (keeps_vfork && !strcmp(import->name, "vfork"))) continue;
            void **slot = (void **)(library->dlpi_addr + relocation->r_offset);
            cache.is_incomplete |= !add_slot(library, (import_slot){slot, import, cache.object_count, type == POINTER});
        }
    }
}

static int read_counts(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    pass *state = argument;
    state->load_count = library->dlpi_adds;
    state->unload_count = library->dlpi_subs;
    return 1;
}

/* Returns 1, which ends the pass, if the list has changed since `read_counts`. */
static int visit_object(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    pass *state = argument;
    if (library->dlpi_adds != state->load_count || library->dlpi_subs != state->unload_count) return 1;
    pthread_mutex_lock(&last_pass_mutex);
    if (!state->object_count && last_pass.is_bound == state->is_bound && last_pass.unload_count == state->unload_count) {
        state->skipped_count = last_pass.object_count; /* the loader appends */
        state->has_failed = last_pass.has_failed;
    }
    if (cache.unload_count != state->unload_count) cache = (__typeof__(cache)){cache.slots, .unload_count = state->unload_count};
    size_t object_index = state->object_count++;
    if (object_index == cache.object_count) {
        scan_object(library, state);
        cache.object_count++;
    }
    size_t first_index = state->slot_index;
    while (state->slot_index < cache.slot_count && cache.slots[state->slot_index].object_index == object_index) state->slot_index++;
    if (object_index >= state->skipped_count) {
        state->has_failed |= cache.is_incomplete;
        state->has_failed |= !write_slots(library, cache.slots + first_index, state->slot_index - first_index, state->is_bound);
        last_pass = *state;
    }
    pthread_mutex_unlock(&last_pass_mutex);
    return 0;
}

bool sc_rebind(const sc_import *imports, size_t count, bool is_bound) {
    pass state;
    do {
        state = (pass){.imports = imports, .import_count = count, .is_bound = is_bound};
        dl_iterate_phdr(read_counts, &state);
        /* An object is listed before it is relocated. dladdr() waits for a dlopen() in another thread to finish. */
        Dl_info unused;
        dladdr(&state, &unused);
    } while (dl_iterate_phdr(visit_object, &state));
    return !state.has_failed;
}

typedef struct {
    const void *address;
    char *path;
    size_t size;
} path_query;

static int copy_path(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    path_query *query = argument;
    if (!find_segment(library, PT_LOAD, query->address)) return 0;
    snprintf(query->path, query->size, "%s", library->dlpi_name);
    return 1;
}

void sc_get_object_path(const void *address, char *path, size_t size) {
    *path = 0;
    dl_iterate_phdr(copy_path, &(path_query){address, path, size});
}
#endif
