/* Passes the prefilter random bytes in buffers of their exact size, so that a sanitizer sees any overrun. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "secret_prefilter.h"

static const char ALPHABET[] = "token:=>/\\@%5D1 [(,&;B3\"2\xfe\xff" "\x81\x91\x92\xa5\xc4\xc7\x00\xcb\xd9\xdb\xdd\xdf";

static char *generate_bytes(size_t size, int any_byte) {
    char *bytes = malloc(size);
    for (size_t index = 0; index < size; index++) bytes[index] = any_byte ? rand() : ALPHABET[rand() % (sizeof ALPHABET - 1)];
    return bytes;
}

static void run_searches(const sc_prefilter *prefilter, const char *bytes, size_t size) {
    sc_scan_payload(prefilter, bytes, size);
    sc_get_shape(bytes, size);
    sc_detect_utf16(bytes, size);
    sc_hits hits = sc_find_hits(prefilter, bytes, size);
    for (int index = 0; index < hits.count; index++) assert(hits.bounds[index] <= size);
    assert(sc_find_secret_delimiter(prefilter, bytes, size, rand() % (size + 2)) <= size);
    assert(sc_find_needle(prefilter, bytes, size, rand() % (size + 2)).end <= size);
}

int main(void) {
    sc_prefilter *base = sc_prefilter_new("token,,n,?k,=e", 14, 0), *prefilter = sc_prefilter_derive(base, 0);
    for (int iteration = 0; iteration < 200000; iteration++) {
        size_t size = rand() % 40;
        char *bytes = generate_bytes(size, iteration % 3 == 0);
        run_searches(prefilter, bytes, size);
        if (size >= SC_MIN_NEEDLE_SIZE && iteration % 4 == 0) {
            size_t start = rand() % (size - SC_MIN_NEEDLE_SIZE + 1);
            assert(sc_prefilter_add(prefilter, bytes + start, size - start));
            assert(sc_find_needle(prefilter, bytes, size, 0).end);
            if (iteration % 8) sc_prefilter_remove(prefilter, bytes + start, size - start);
        }
        if (iteration % 16 == 1) {
            assert(sc_prefilter_add_base64(prefilter, bytes, size));
            sc_prefilter_remove_base64(prefilter, bytes, size);
        }
        free(bytes);
    }
    for (size_t depth = SC_MAX_DEPTH - 1; depth < SC_MAX_DEPTH + 3; depth++) {
        char *nested = memset(malloc(depth + 1), 0x91, depth);
        nested[depth] = 1;
        assert((sc_get_shape(nested, depth + 1) == 0) == (depth <= SC_MAX_DEPTH));
        free(nested);
    }
    sc_prefilter_free(prefilter), sc_prefilter_free(base);
}
