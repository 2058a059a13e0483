/* The secret prefilter: one pass over a packed payload that decides whether the Python redactor must run.
 *
 * Every function here relies on the GIL: none may run while another changes the same prefilter. */
#ifndef SHADOWCAP_SECRET_PREFILTER_H
#define SHADOWCAP_SECRET_PREFILTER_H

#include <stddef.h>
#include <stdint.h>

/* begin cffi */
#define SC_SCAN_SECRET 1 /* may hold a secret */
#define SC_SCAN_BINARY 2 /* needs the encoder: contains a bin or an ext, or is very deep or large */

#define SC_SHAPE_TAGGED 4    /* holds a tagged value */
#define SC_SHAPE_INVALID 8   /* is not exactly one well-formed value */
#define SC_SHAPE_NOT_JSON 16 /* holds something that JSON must escape */
#define SC_SHAPE_BIN 32      /* holds a bin, which may have been a bytearray or a memoryview */

#define SC_MAX_DEPTH 128
#define SC_LARGE_PAYLOAD 1048576
#define SC_MIN_NEEDLE_SIZE 8
#define SC_MAX_HIT_BOUNDS 96

typedef struct sc_prefilter sc_prefilter;

typedef struct {
    size_t start, end;
} sc_span;

/* Three offsets for each value: where its key starts, where it starts, and where it ends. */
typedef struct {
    int count;
    uint32_t bounds[SC_MAX_HIT_BOUNDS];
} sc_hits;

/* `names` holds the endings of secret names, separated by commas. One that starts with '=' counts only before
 * a '='. One that starts with '?' is a label, whose value may be a secret name. One that starts with '!' is
 * a key that affects its whole map. NULL when out of memory. */
sc_prefilter *sc_prefilter_new(const char *names, size_t size, int matches_all);
/* A prefilter with no needles, and with the names of `other`, which must outlive it. */
sc_prefilter *sc_prefilter_derive(const sc_prefilter *other, int matches_all);
void sc_prefilter_free(sc_prefilter *prefilter);

/* Needles are the encodings of known secrets. Adding returns 0 when out of memory. */
int sc_prefilter_add(sc_prefilter *prefilter, const char *needle, size_t size);
void sc_prefilter_remove(sc_prefilter *prefilter, const char *needle, size_t size);

/* The same for the base64 encodings of `secret` at each alignment. Each removal undoes one addition. */
int sc_prefilter_add_base64(sc_prefilter *prefilter, const char *secret, size_t size);
void sc_prefilter_remove_base64(sc_prefilter *prefilter, const char *secret, size_t size);

/* SC_SCAN_ bits. */
int sc_scan_payload(const sc_prefilter *prefilter, const char *packed, size_t size);

/* The values that may hold a secret, if each can be classified without context: a matching text, with no key,
 * or a text, a boolean or nil under a key that may be a secret name. `count` is -1 if a full traversal is needed. */
sc_hits sc_find_hits(const sc_prefilter *prefilter, const char *packed, size_t size);

/* Whether free text may hold a secret. */
int sc_may_contain_secret(const sc_prefilter *prefilter, const char *text, size_t size);

/* SC_SHAPE_ bits. */
int sc_get_shape(const char *packed, size_t size);

/* 1 if the text starts like UTF-16 in little-endian order, 2 if in big-endian order, and otherwise 0. */
int sc_detect_utf16(const char *text, size_t size);

/* Starting at `from`, the offset of the first delimiter that follows a secret name, comes between a label and a secret name, or
 * starts a URL's user info, or the first bracket beside a secret name; `size` if there is none. */
size_t sc_find_secret_delimiter(const sc_prefilter *prefilter, const char *text, size_t size, size_t from);

/* The needle that ends first beyond `after`, and the longest of those; `end` is 0 if there is none. */
sc_span sc_find_needle(const sc_prefilter *prefilter, const char *text, size_t size, size_t after);
int sc_has_needle(const sc_prefilter *prefilter, const char *text, size_t size);
/* end cffi */

#endif
