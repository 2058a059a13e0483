/* A context manager that sets a context variable, and that no signal handler can interrupt. */
#ifndef SHADOWCAP_OVERRIDE_H
#define SHADOWCAP_OVERRIDE_H

/* begin cffi */
/* Adds the ContextOverride type to an imported module, and returns 0. */
int sc_override_export(const char *module_name);
/* end cffi */

#endif
