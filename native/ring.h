/* The queue between the application's threads and the journal's writer. docs/format.md gives its layout. */
#ifndef SHADOWCAP_RING_H
#define SHADOWCAP_RING_H

/* begin cffi */
/* Adds the ring's type and functions to an imported module, and returns 0. They take Python objects as they
   are, since cffi's argument conversion would cost more than a whole push. */
int sc_ring_export(const char *module_name);
/* end cffi */

#endif
