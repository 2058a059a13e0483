/* Replaces the C pointers of built-in functions, so that a patch also reaches references taken before it.
 *
 * Every function here relies on the GIL. */
#ifndef SHADOWCAP_FUNCTION_PATCH_H
#define SHADOWCAP_FUNCTION_PATCH_H

#include <stdint.h>

/* begin cffi */
/* Adds get_builtin(), create_patch(), install_patch() and uninstall_patch() to `module`. Returns -1 on failure. */
int sc_function_patch_export(uintptr_t module);

/* The port on which `fd` listens for TCP connections, or 0. Unlike a socket object, this cannot change its mode. */
int sc_get_listening_port(int fd);
/* end cffi */

#endif
