/* Gets the Python handler's decision on an intercepted call, from a thread that may not hold the GIL. */
#ifndef SHADOWCAP_GUARD_REQUESTS_H
#define SHADOWCAP_GUARD_REQUESTS_H

#include "guard.h"

#include <stddef.h>

#define SC_ANY_SESSION (SC_RECORDING | SC_REPLAYING)

/* Takes the arguments of `sc_guard_set_mode`. */
void sc_set_handler(int mode, uintptr_t handler);

/* False in a forked child, which runs no session and may have no usable GIL. */
bool sc_is_guarded_process(void);

/* Whether this process has an open session with one of `modes`. */
bool sc_is_mode_active(int modes);

/* On a timeout, the call is denied if a session with one of `strict_modes` is open. Sets errno on denial. */
int sc_get_decision(const void *call_site, int strict_modes, const char *event, const void *subject, size_t size, long detail);

#endif
