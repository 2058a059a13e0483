/* Calls a Python handler before a C library connects, sends, looks up a name, starts a process or changes a file. */
#ifndef SHADOWCAP_GUARD_H
#define SHADOWCAP_GUARD_H

#include <stdbool.h>
#include <stdint.h>

/* begin cffi */
/* The kinds of open session. A mode is a bitwise OR of these. */
enum { SC_RECORDING = 1, SC_REPLAYING = 2, SC_PROTECTING_FILES = 4 };

/* The handler's results. SC_EXEMPT allows this and every later write to the same open file. */
enum { SC_DENY = 0, SC_ALLOW = 1, SC_EXEMPT = 2 };

/* `handler` is the address of handler(event, subject, detail, library, context, frame), which is never freed. */
void sc_guard_set_mode(int mode, uintptr_t handler);

/* Points the imports of every loaded object at the stubs, or back. Objects loaded later follow.
 * The stubs stay once a thread of a C library has been denied a port. */
void sc_guard_rebind(bool is_bound);

/* Whether this platform has the mechanism, every object has been rebound, and none has Go code. */
bool sc_guard_is_complete(void);

/* How many calls were denied because the handler did not return in time. */
unsigned sc_guard_get_timeout_count(void);

/* Whether calls that no open session would deny go unreported, after a timeout. Setting the mode resets it. */
bool sc_guard_is_listing_suspended(void);

/* Whether `pid` is a child of this process. On macOS, `os.waitid` needs Python 3.13. */
bool sc_is_child(int pid);
/* end cffi */

/* Set while a thread runs a built-in function that a guard in Python has already checked. */
extern _Thread_local bool sc_is_checked;

#endif
