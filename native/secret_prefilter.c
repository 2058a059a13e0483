#include "secret_prefilter.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

enum {
    SYMBOLS = 38,                      /* "none", 26 letters, 10 digits and "not ASCII" */
    GRAM = SC_MIN_NEEDLE_SIZE,     /* bytes that the filter hashes at once */
    TAIL = 12,                /* most needles are at least this long */
    STRIDE = TAIL - GRAM + 1, /* sampling this often hits every full-length tail */
    INITIAL_CAPACITY = 64,
    FILTER_SHIFT = 6, /* the filter has 64 bits for each slot */
    MAX_USER_INFO = 4096,
    MAX_TAG = 512,
    MAX_NAME = 256,
    MAX_GAP = 64,
    MAX_PAIR = 4, /* a name may occur in an array this short: a pair, or a tagged string */
};

enum { SECRET = 1, LABEL = 2, ASSIGNED = 4, MAP_LEVEL = 8 }; /* kinds of name */

/* A node of the trie of names, which is walked from a name's last letter. next[0] has a whole name's kinds. */
typedef struct {
    uint32_t next[SYMBOLS];
} trie_node;

/* A primary needle is indexed by its size and last gram. Later needles that equal it in both, as tokens with a
 * common suffix do, are secondary, and are indexed by their digests. */
typedef struct {
    uint64_t digest;
    uint32_t size; /* 0 in a free slot, REMOVED in an emptied one */
    uint8_t tail[TAIL]; /* a shorter needle has zeros before it */
    uint32_t secondary_count;
    uint16_t base64_reference_count; /* the number of secrets of which it is a base64 encoding */
    bool is_literal, is_secondary;
} needle_slot;

#define REMOVED UINT32_MAX

struct sc_prefilter {
    bool matches_all, has_short_needle, borrows_names;
    uint8_t symbols[256];
    trie_node *names;
    needle_slot *slots; /* open addressing */
    uint64_t *filter;   /* one bit for each gram of each tail */
    size_t capacity, used_count, live_count;
    unsigned hash_shift; /* how many low bits of a gram's hash the filter does not use */
};

ALWAYS_INLINE uint64_t load_word(const uint8_t *cursor) {
    uint64_t word;
    memcpy(&word, cursor, sizeof word);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word;
}

/* Names */

static void fill_symbols(uint8_t *symbols) {
    for (int letter = 0; letter < 26; letter++) symbols['a' + letter] = symbols['A' + letter] = 1 + letter;
    for (int digit = 0; digit < 10; digit++) symbols['0' + digit] = 27 + digit;
    memset(symbols + 128, SYMBOLS - 1, 128);
}

static void fill_names(sc_prefilter *prefilter, const uint8_t *names, size_t size) {
    uint32_t node = 0, count = 1;
    while (size--) {
        uint8_t symbol = prefilter->symbols[names[size]];
        if (symbol) {
            uint32_t *next = &prefilter->names[node].next[symbol];
            node = *next ? *next : (*next = count++);
        }
        if (node && (size == 0 || names[size] == ',')) {
            uint8_t prefix = names[size + (names[size] == ',')];
            prefilter->names[node].next[0] |= prefix == '?'   ? LABEL
                                              : prefix == '=' ? ASSIGNED
                                              : prefix == '!' ? MAP_LEVEL
                                                              : SECRET;
            node = 0;
        }
    }
}

ALWAYS_INLINE bool is_delimiter(uint8_t byte) { return byte == ':' || byte == '=' || byte == '>'; }

/* Case and punctuation are ignored. In free text, stopping at a delimiter keeps the scan linear. */
ALWAYS_INLINE int get_suffix_kinds(const sc_prefilter *prefilter, const uint8_t *start, const uint8_t *end,
                                   bool in_text) {
    uint32_t node = 0, kinds = 0;
    while (end > start && !(kinds & SECRET)) {
        uint8_t byte = *--end, symbol = prefilter->symbols[byte];
        if (symbol) {
            node = prefilter->names[node].next[symbol];
            if (!node) break;
            kinds |= prefilter->names[node].next[0];
        } else if (in_text && is_delimiter(byte)) {
            break;
        }
    }
    return kinds;
}

ALWAYS_INLINE bool ends_in_name(const sc_prefilter *prefilter, const uint8_t *start, const uint8_t *end, bool in_text) {
    return get_suffix_kinds(prefilter, start, end, in_text) & SECRET;
}

/* Delimiters in text */

static bool is_port(const uint8_t *cursor, const uint8_t *end) {
    const uint8_t *first = cursor;
    while (cursor < end && *cursor >= '0' && *cursor <= '9') cursor++;
    return cursor > first && cursor < end && (*cursor == '/' || *cursor == '?' || *cursor == '#');
}

/* `cursor` is just past a colon. JSON may write the slashes as "\/". */
static bool starts_user_info(const uint8_t *cursor, const uint8_t *end) {
    for (int slash = 0; slash < 2; slash++) {
        if (cursor < end && *cursor == '\\') cursor++;
        if (cursor == end || *cursor++ != '/') return false;
    }
    if (end - cursor > MAX_USER_INFO) end = cursor + MAX_USER_INFO;
    bool in_password = false;
    for (; cursor < end && *cursor > ' ' && *cursor != '"'; cursor++) {
        if (*cursor == '@') return true;
        if (in_password) continue;
        if (*cursor == '/' || (*cursor == ':' && is_port(cursor + 1, end))) return false;
        in_password = *cursor == ':';
    }
    return false;
}

/* `end` is at the ">" of a tag that has attributes, as in <Password Type="text">. */
static bool tag_ends_in_name(const sc_prefilter *prefilter, const uint8_t *text, const uint8_t *end) {
    const uint8_t *name_end = NULL;
    if (end - text > MAX_TAG) text = end - MAX_TAG;
    while (end > text && *--end != '>') {
        if (*end == '<') return name_end && ends_in_name(prefilter, end, name_end, true);
        if (*end <= ' ') name_end = end;
    }
    return false;
}

/* The escapes of a quote in a text that is embedded in another. */
static const char *const QUOTES[] = {"&quot;", "&#34;", "&#034;", "&#x22;", "&#39;",    "&#039;",     "&#x27;",
                                     "&apos;", "%22",   "\\u0022", "&amp;quot;", "\\u0026quot;", NULL};

static bool starts_with(const uint8_t *cursor, const uint8_t *end, const char *prefix) {
    size_t length = strlen(prefix);
    return (size_t)(end - cursor) >= length && !memcmp(cursor, prefix, length);
}

static const uint8_t *strip_escaped_quote(const uint8_t *text, const uint8_t *end) {
    for (const char *const *quote = QUOTES; *quote; quote++) {
        size_t length = strlen(*quote);
        if ((size_t)(end - text) >= length && !memcmp(end - length, *quote, length)) return end - length;
    }
    return end;
}

ALWAYS_INLINE bool is_quote(uint8_t byte) { return byte == '"' || byte == '\'' || byte == '\\'; }

/* Whether the first word or string from `cursor` on is a secret name. */
static bool starts_name(const sc_prefilter *prefilter, const uint8_t *cursor, const uint8_t *end) {
    if (end - cursor > MAX_NAME) end = cursor + MAX_NAME;
    while (cursor < end && (*cursor <= ' ' || is_quote(*cursor) || *cursor == '&')) {
        size_t step = *cursor == '\\' && cursor + 1 < end && cursor[1] == 'n' ? 2 : 1;
        for (const char *const *quote = QUOTES; *quote && (*cursor == '&' || *cursor == '\\'); quote++)
            if (starts_with(cursor, end, *quote)) step = strlen(*quote);
        cursor += step;
    }
    const uint8_t *stop = cursor;
    while (stop < end && (prefilter->symbols[*stop] || (*stop >= '-' && *stop <= ':') || *stop == '_')) stop++;
    return stop < end && *stop != ' ' && ends_in_name(prefilter, cursor, stop, false);
}

/* `name_end` is before `delimiter`, and `value` is after it. */
ALWAYS_INLINE bool is_secret_assignment(const sc_prefilter *prefilter, const uint8_t *text, const uint8_t *end,
                            const uint8_t *name_end, uint8_t delimiter, const uint8_t *value) {
    if (name_end - text >= 3) {
        if (name_end[-3] == '%' && name_end[-2] == '5') name_end -= 3; /* user%5Bpassword%5D= */
        else if (name_end[-1] == ';' || name_end[-1] == '2') name_end = strip_escaped_quote(text, name_end);
    }
    int kinds = get_suffix_kinds(prefilter, text, name_end, true);
    return kinds & SECRET || (kinds & ASSIGNED && delimiter == '=') ||
           (kinds & LABEL && starts_name(prefilter, value, end));
}

/* `cursor` starts an escape. It may encode a delimiter, as in a URL inside a URL, or in what Gson writes. */
static bool is_escaped_secret_delimiter(const sc_prefilter *prefilter, const uint8_t *text, const uint8_t *end,
                                        const uint8_t *cursor) {
    if (*cursor == '&')
        return starts_with(cursor, end, "&gt;") && is_secret_assignment(prefilter, text, end, cursor, '>', cursor + 4);
    const char *prefix = *cursor == '%' ? "%3" : "\\u003";
    const uint8_t *last = cursor + strlen(prefix);
    if (end - cursor <= last - cursor || !starts_with(cursor, end, prefix) || !memchr("adeADE", *last, 6)) return false;
    return is_secret_assignment(prefilter, text, end, cursor, (*last | 32) == 'd' ? '=' : ':', last + 1);
}

/* `cursor` is a bracket: that of `credentials[id]=`, or one that opens a pair in a list. */
static bool is_secret_bracket(const sc_prefilter *prefilter, const uint8_t *text, const uint8_t *end,
                              const uint8_t *cursor) {
    const uint8_t *before = cursor, *limit = cursor - text > MAX_GAP ? cursor - MAX_GAP : text;
    if (cursor > text && *cursor != '(' && (prefilter->symbols[cursor[-1]] || cursor[-1] == ']') &&
        ends_in_name(prefilter, cursor - text > MAX_NAME ? cursor - MAX_NAME : text, cursor, true))
        return true;
    while (before > limit) {
        if (before[-1] <= ' ') before--;
        else if (before - limit >= 2 && !memcmp(before - 2, "\\n", 2)) before -= 2;
        else break;
    }
    return before > text && (before[-1] == '[' || before[-1] == ',') && starts_name(prefilter, cursor + 1, end);
}

ALWAYS_INLINE bool is_secret_delimiter(const sc_prefilter *prefilter, const uint8_t *text, const uint8_t *end,
                                       const uint8_t *cursor) {
    if (!is_delimiter(*cursor)) {
        bool is_bracket = *cursor == '[' || *cursor == '(' ||
                          (*cursor == '%' && end - cursor > 2 && cursor[1] == '5' && (cursor[2] | 32) == 'b');
        return is_bracket ? is_secret_bracket(prefilter, text, end, cursor)
                          : is_escaped_secret_delimiter(prefilter, text, end, cursor);
    }
    if (cursor + 1 < end && *cursor == ':' && (cursor[1] == '/' || cursor[1] == '\\') &&
        starts_user_info(cursor + 1, end))
        return true;
    if (*cursor == '>' && cursor > text && (cursor[-1] == '"' || cursor[-1] == '\'') &&
        tag_ends_in_name(prefilter, text, cursor))
        return true;
    return is_secret_assignment(prefilter, text, end, cursor, *cursor, cursor + 1);
}

typedef uint8_t byte_vector __attribute__((vector_size(16)));

size_t sc_find_secret_delimiter(const sc_prefilter *prefilter, const char *chars, size_t size, size_t from) {
    const uint8_t *text = (const uint8_t *)chars, *end = text + size;
    for (; from < size; from += sizeof(byte_vector)) {
        byte_vector bytes = {0};
        if (size - from >= sizeof bytes) memcpy(&bytes, text + from, sizeof bytes);
        else memcpy(&bytes, text + from, size - from);
        byte_vector delimiter_mask = (byte_vector)((bytes == ':') | (bytes == '=') | (bytes == '>') | (bytes == '%') |
                                                   (bytes == '\\') | (bytes == '&') | (bytes == '[') | (bytes == '('));
        for (size_t half = 0; half < sizeof delimiter_mask; half += 8) {
            uint64_t hits = load_word((const uint8_t *)&delimiter_mask + half) & 0x8080808080808080;
            for (; hits; hits &= hits - 1) {
                size_t position = from + half + __builtin_ctzll(hits) / 8;
                if (is_secret_delimiter(prefilter, text, end, text + position)) return position;
            }
        }
    }
    return size;
}

ALWAYS_INLINE int detect_utf16(const uint8_t *text, size_t size) {
    if (size < 16 || (text[0] < 0xfe && text[0] && text[1])) return 0;
    if (text[0] >= 0xfe) return text[0] + text[1] != 0xfe + 0xff ? 0 : text[0] == 0xff ? 1 : 2;
    int low = !text[0];
    for (int position = 0; position < 16; position += 2)
        if (text[position + !low] || text[position + low] < '\t' || text[position + low] > '~') return 0;
    return 1 + low;
}

int sc_detect_utf16(const char *text, size_t size) { return detect_utf16((const uint8_t *)text, size); }

/* Needles */

ALWAYS_INLINE uint64_t hash_gram(const uint8_t *gram) { return load_word(gram) * 0x9e3779b97f4a7c15; }

static uint64_t compute_digest(const uint8_t *needle, size_t size) {
    uint64_t digest = 0xcbf29ce484222325;
    for (size_t position = 0; position < size; position += GRAM) {
        digest = (digest ^ load_word(needle + (position + GRAM < size ? position : size - GRAM))) * 0xd6e8feb86659fd93;
        digest ^= digest >> 32;
    }
    return digest;
}

static size_t get_initial_index(const sc_prefilter *prefilter, uint64_t word) {
    uint64_t hash = (word * 0x9e3779b97f4a7c15 >> 29 ^ word) * 0xd6e8feb86659fd93;
    return hash >> (prefilter->hash_shift + FILTER_SHIFT);
}

static size_t get_next_index(const sc_prefilter *prefilter, size_t index) {
    return (index + 1) & (prefilter->capacity - 1);
}

static uint64_t get_last_gram(const needle_slot *needle) { return load_word(needle->tail + TAIL - GRAM); }

static bool is_referenced(const needle_slot *needle) { return needle->is_literal || needle->base64_reference_count; }

static void insert_needle(sc_prefilter *prefilter, const needle_slot *needle) {
    size_t index = get_initial_index(prefilter, needle->is_secondary ? needle->digest : get_last_gram(needle));
    while (prefilter->slots[index].size) index = get_next_index(prefilter, index);
    prefilter->slots[index] = *needle;
    prefilter->used_count++, prefilter->live_count++;
    prefilter->has_short_needle |= needle->size < TAIL;
    for (int offset = 0; offset < STRIDE; offset++) {
        uint64_t bit = hash_gram(needle->tail + offset) >> prefilter->hash_shift;
        prefilter->filter[bit / 64] |= 1ULL << bit % 64;
    }
}

/* Also clears the tombstones and filter bits of removed needles. */
static bool rebuild_table(sc_prefilter *prefilter) {
    size_t capacity = INITIAL_CAPACITY, old_capacity = prefilter->capacity;
    while (capacity < 3 * prefilter->live_count) capacity *= 2;
    needle_slot *slots = calloc(capacity, sizeof *slots), *old = prefilter->slots;
    uint64_t *filter = calloc(capacity, sizeof *filter);
    if (!slots || !filter) {
        free(slots), free(filter);
        return false;
    }
    free(prefilter->filter);
    prefilter->slots = slots, prefilter->filter = filter;
    prefilter->capacity = capacity, prefilter->used_count = prefilter->live_count = 0,
    prefilter->has_short_needle = false;
    prefilter->hash_shift = 64 - FILTER_SHIFT - __builtin_ctzll(capacity);
    for (size_t index = 0; index < old_capacity; index++)
        if (old[index].size && old[index].size != REMOVED) insert_needle(prefilter, &old[index]);
    free(old);
    return true;
}

static needle_slot create_slot(const char *needle, size_t size) {
    needle_slot slot = {.digest = compute_digest((const uint8_t *)needle, size), .size = (uint32_t)size};
    size_t tail_size = size < TAIL ? size : TAIL;
    memcpy(slot.tail + TAIL - tail_size, needle + size - tail_size, tail_size);
    return slot;
}

static needle_slot *find_primary(const sc_prefilter *prefilter, const needle_slot *needle) {
    uint64_t gram = get_last_gram(needle);
    for (size_t index = get_initial_index(prefilter, gram); prefilter->slots[index].size;
         index = get_next_index(prefilter, index)) {
        needle_slot *slot = &prefilter->slots[index];
        if (slot->size == needle->size && !slot->is_secondary && get_last_gram(slot) == gram) return slot;
    }
    return NULL;
}

/* Returns `primary` or one of its secondary needles. */
static needle_slot *find_slot(const sc_prefilter *prefilter, needle_slot *primary, uint64_t digest) {
    if (primary->digest == digest) return primary;
    if (!primary->secondary_count) return NULL;
    for (size_t index = get_initial_index(prefilter, digest); prefilter->slots[index].size;
         index = get_next_index(prefilter, index)) {
        needle_slot *slot = &prefilter->slots[index];
        if (slot->size == primary->size && slot->digest == digest) return slot;
    }
    return NULL;
}

/* A primary needle stays while it has secondary needles. */
static void remove_needle(sc_prefilter *prefilter, needle_slot *primary, needle_slot *needle) {
    if (needle != primary) needle->size = REMOVED, prefilter->live_count--, primary->secondary_count--;
    if (!is_referenced(primary) && !primary->secondary_count) primary->size = REMOVED, prefilter->live_count--;
}

typedef enum { ADD_LITERAL, REMOVE_LITERAL, ADD_BASE64, REMOVE_BASE64 } needle_operation;

/* A needle stays while it is an encoding of any secret. */
static bool update_needle(sc_prefilter *prefilter, const char *needle, size_t size, needle_operation operation) {
    if (size < SC_MIN_NEEDLE_SIZE || size >= REMOVED) return true;
    needle_slot new_slot = create_slot(needle, size), *primary = find_primary(prefilter, &new_slot);
    needle_slot *existing = primary ? find_slot(prefilter, primary, new_slot.digest) : NULL,
                *slot = existing ? existing : &new_slot;
    if (operation == ADD_LITERAL || operation == REMOVE_LITERAL) slot->is_literal = operation == ADD_LITERAL;
    else if (operation == ADD_BASE64) slot->base64_reference_count++;
    else if (slot->base64_reference_count) slot->base64_reference_count--;
    if (existing && !is_referenced(existing)) remove_needle(prefilter, primary, existing);
    if (existing || !is_referenced(&new_slot)) return true;
    if (primary) primary->secondary_count++, new_slot.is_secondary = true;
    if (2 * prefilter->used_count >= prefilter->capacity && !rebuild_table(prefilter)) return false;
    insert_needle(prefilter, &new_slot);
    return true;
}

int sc_prefilter_add(sc_prefilter *prefilter, const char *needle, size_t size) {
    return update_needle(prefilter, needle, size, ADD_LITERAL);
}

void sc_prefilter_remove(sc_prefilter *prefilter, const char *needle, size_t size) {
    update_needle(prefilter, needle, size, REMOVE_LITERAL);
}

/* Writes the characters that depend on `secret` alone, after omitting its first `skipped` bits. */
static size_t encode_base64(char *out, const uint8_t *secret, size_t size, int skipped) {
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    size_t length = 0;
    for (size_t bit = skipped; bit + 6 <= 8 * size; bit += 6) {
        unsigned pair = secret[bit / 8] << 8 | secret[(bit + 5) / 8];
        out[length++] = DIGITS[pair >> (10 - bit % 8) & 63];
    }
    return length;
}

static bool update_base64_needles(sc_prefilter *prefilter, const char *secret, size_t size,
                                  needle_operation operation) {
    char *encoded = malloc(size / 3 * 4 + 4);
    bool is_successful = encoded;
    for (int skipped = 0; is_successful && skipped < 6; skipped += 2) {
        size_t length = encode_base64(encoded, (const uint8_t *)secret, size, skipped);
        is_successful = update_needle(prefilter, encoded, length, operation);
        if (!memchr(encoded, '+', length) && !memchr(encoded, '/', length)) continue;
        for (char *cursor = encoded; cursor < encoded + length; cursor++)
            *cursor = *cursor == '+' ? '-' : *cursor == '/' ? '_' : *cursor;
        is_successful &= update_needle(prefilter, encoded, length, operation);
    }
    free(encoded);
    return is_successful;
}

int sc_prefilter_add_base64(sc_prefilter *prefilter, const char *secret, size_t size) {
    return update_base64_needles(prefilter, secret, size, ADD_BASE64);
}

void sc_prefilter_remove_base64(sc_prefilter *prefilter, const char *secret, size_t size) {
    update_base64_needles(prefilter, secret, size, REMOVE_BASE64);
}

/* The size of the longest needle that ends at text + end, or 0. */
static size_t find_longest_needle(const sc_prefilter *prefilter, const uint8_t *text, size_t end) {
    uint64_t gram = load_word(text + end - GRAM);
    size_t longest = 0;
    for (size_t index = get_initial_index(prefilter, gram); prefilter->slots[index].size;
         index = get_next_index(prefilter, index)) {
        needle_slot *primary = &prefilter->slots[index];
        if (primary->size == REMOVED || primary->size > end || primary->size <= longest) continue;
        if (primary->is_secondary || get_last_gram(primary) != gram) continue;
        const needle_slot *slot =
            find_slot(prefilter, primary, compute_digest(text + end - primary->size, primary->size));
        if (slot && is_referenced(slot)) longest = slot->size;
    }
    return longest;
}

sc_span sc_find_needle(const sc_prefilter *prefilter, const char *chars, size_t size, size_t after) {
    const uint8_t *text = (const uint8_t *)chars;
    const uint64_t *filter = prefilter->filter;
    const unsigned shift = prefilter->hash_shift;
    if (!prefilter->live_count || after >= size) return (sc_span){0, 0};
    /* The gram at `position` lies in every tail that ends from position + GRAM to position + TAIL. */
    const size_t stride = prefilter->has_short_needle ? 1 : STRIDE;
    size_t first_end = after < SC_MIN_NEEDLE_SIZE ? SC_MIN_NEEDLE_SIZE : after + 1;
    for (size_t position = first_end - GRAM; position + GRAM <= size; position += stride) {
        uint64_t bit = hash_gram(text + position) >> shift;
        if (__builtin_expect(!(filter[bit / 64] >> bit % 64 & 1), 1)) continue;
        for (size_t end = position + GRAM; end <= position + TAIL && end <= size; end++) {
            size_t found = find_longest_needle(prefilter, text, end);
            if (found) return (sc_span){end - found, end};
        }
    }
    return (sc_span){0, 0};
}

int sc_has_needle(const sc_prefilter *prefilter, const char *text, size_t size) {
    return sc_find_needle(prefilter, text, size, 0).end != 0;
}

/* The prefilter's lifetime */

sc_prefilter *sc_prefilter_new(const char *names, size_t size, int matches_all) {
    sc_prefilter *prefilter = calloc(1, sizeof *prefilter);
    if (!prefilter) return NULL;
    prefilter->matches_all = matches_all;
    prefilter->names = calloc(size + 1, sizeof *prefilter->names);
    if (!prefilter->names || !rebuild_table(prefilter)) {
        sc_prefilter_free(prefilter);
        return NULL;
    }
    fill_symbols(prefilter->symbols);
    fill_names(prefilter, (const uint8_t *)names, size);
    return prefilter;
}

sc_prefilter *sc_prefilter_derive(const sc_prefilter *other, int matches_all) {
    sc_prefilter *prefilter = calloc(1, sizeof *prefilter);
    if (!prefilter) return NULL;
    prefilter->matches_all = matches_all, prefilter->borrows_names = true, prefilter->names = other->names;
    memcpy(prefilter->symbols, other->symbols, sizeof prefilter->symbols);
    if (rebuild_table(prefilter)) return prefilter;
    sc_prefilter_free(prefilter);
    return NULL;
}

void sc_prefilter_free(sc_prefilter *prefilter) {
    if (!prefilter->borrows_names) free(prefilter->names);
    free(prefilter->slots), free(prefilter->filter);
    free(prefilter);
}

/* msgpack */

typedef enum { INVALID, SCALAR, DOUBLE, TEXT, BIN, TAG, ARRAY, MAP } token_kind;

typedef struct {
    token_kind kind;
    uint64_t size; /* bytes that follow the head, or entries of an array or a map */
} token;

/* For the first bytes 0xc0 to 0xdf: the kind, the width of the size field, and the size if there is no field. */
static const struct {
    uint8_t kind, width, size;
} HEADS[32] = {
    {SCALAR, 0, 0},  {INVALID, 0, 0}, {SCALAR, 0, 0},  {SCALAR, 0, 0},  {BIN, 1, 0},    {BIN, 2, 0},    {BIN, 4, 0},
    {TAG, 1, 0},     {INVALID, 0, 0}, {INVALID, 0, 0}, {SCALAR, 0, 4},  {DOUBLE, 0, 8}, {SCALAR, 0, 1}, {SCALAR, 0, 2},
    {SCALAR, 0, 4},  {SCALAR, 0, 8},  {SCALAR, 0, 1},  {SCALAR, 0, 2},  {SCALAR, 0, 4}, {SCALAR, 0, 8}, {INVALID, 0, 0},
    {INVALID, 0, 0}, {INVALID, 0, 0}, {INVALID, 0, 0}, {INVALID, 0, 0}, {TEXT, 1, 0},   {TEXT, 2, 0},   {TEXT, 4, 0},
    {ARRAY, 2, 0},   {ARRAY, 4, 0},   {MAP, 2, 0},     {MAP, 4, 0},
};

/* Moves *cursor, which is before `end`, past a token's head. */
ALWAYS_INLINE token read_head(const uint8_t **cursor, const uint8_t *end) {
    uint8_t first = *(*cursor)++;
    if ((first & 0xe0) == 0xa0) return (token){TEXT, first & 31};
    if (first < 0x80 || first >= 0xe0) return (token){SCALAR, 0};
    if (first < 0xa0) return (token){first < 0x90 ? MAP : ARRAY, first & 15};
    token head = {HEADS[first - 0xc0].kind, HEADS[first - 0xc0].size};
    int width = HEADS[first - 0xc0].width;
    if (end - *cursor < width) return (token){INVALID, 0};
    while (width--) head.size = head.size << 8 | *(*cursor)++;
    if (head.kind == TAG) return (token){head.size ? INVALID : TAG, 1};
    return head;
}

typedef struct {
    uint64_t remaining, count; /* tokens: a map's entry counts twice */
    bool is_map;
} container;

ALWAYS_INLINE bool json_must_escape(token head, const uint8_t *body, bool is_key) {
    if (is_key) return head.kind != TEXT || (head.size && body[0] == '$');
    if (head.kind == DOUBLE) return (body[0] & 0x7f) == 0x7f && body[1] >= 0xf0;
    return head.kind == BIN || head.kind == TAG;
}

typedef struct {
    sc_hits found;
    const uint8_t *packed, *key; /* the key before this token, if it may be a secret name */
    int tagged_depth;            /* of the outermost tagged value that the walk is in, or 0 */
    bool has_name, has_value;  /* together, a record such as {"api_key": "token", "value": "x"} */
} hit_collector;

/* The token starts at `first`, and `kinds` are those of its text. False if it cannot be classified without context. */
static bool collect_hit(const sc_prefilter *prefilter, hit_collector *state, token head, const uint8_t *first,
                        const uint8_t *body, bool is_key, int kinds, int depth) {
    const uint8_t *key = state->key;
    const char *text = (const char *)body;
    state->key = NULL;
    if (depth < state->tagged_depth) state->tagged_depth = 0;
    if (head.kind == TAG && !state->tagged_depth) state->tagged_depth = depth;
    if (head.kind != TEXT && head.kind != BIN) {
        if (!key || *first < 0xc0 || *first > 0xc3) return !key;
    } else if (is_key) {
        state->has_value |= head.size >= 5 && !strncasecmp(text + head.size - 5, "value", 5);
        if (kinds & SECRET) state->key = first;
        return !(kinds & MAP_LEVEL) && !sc_may_contain_secret(prefilter, text, head.size);
    } else if (key) {
        state->has_name |= kinds & SECRET;
    } else {
        if (kinds & SECRET) return false;
        if (!sc_may_contain_secret(prefilter, text, head.size)) return true;
        if (state->tagged_depth) return false;
    }
    if (state->found.count == SC_MAX_HIT_BOUNDS) return false;
    const uint8_t *bounds[] = {key ? key : first, first, body + head.size};
    for (int index = 0; index < 3; index++) state->found.bounds[state->found.count++] = bounds[index] - state->packed;
    return true;
}

/* Checks the structure; with a prefilter, also checks each string in a position where a name may occur. */
ALWAYS_INLINE int walk_payload(const sc_prefilter *prefilter, const uint8_t *cursor, size_t size,
                               hit_collector *collector) {
    const uint8_t *end = cursor + size;
    container outer[SC_MAX_DEPTH], inner = {.remaining = 1};
    int depth = 0, found = 0, kinds = 0;
    while (cursor < end) {
        const uint8_t *first = cursor;
        token head = read_head(&cursor, end);
        if (head.kind == INVALID || head.size > (uint64_t)(end - cursor)) return SC_SHAPE_INVALID;
        bool is_key = inner.is_map && inner.remaining % 2 == 0;
        if (!prefilter && json_must_escape(head, cursor, is_key)) found |= SC_SHAPE_NOT_JSON;
        if (head.kind == TAG) {
            if (inner.is_map || inner.remaining != inner.count) return SC_SHAPE_INVALID;
            found |= SC_SHAPE_TAGGED | SC_SCAN_BINARY;
        }
        inner.remaining--;
        if (head.kind == ARRAY || head.kind == MAP) {
            if (collector && !collect_hit(prefilter, collector, head, first, cursor, is_key, 0, depth))
                return SC_SHAPE_INVALID;
            if (depth == SC_MAX_DEPTH) return SC_SHAPE_INVALID;
            uint64_t count = head.kind == MAP ? 2 * head.size : head.size;
            outer[depth++] = inner;
            inner = (container){count, count, head.kind == MAP};
        } else {
            if (head.kind == BIN) found |= SC_SCAN_BINARY | SC_SHAPE_BIN;
            if (prefilter && (head.kind == TEXT || head.kind == BIN)) {
                bool may_be_name = is_key || inner.count <= MAX_PAIR || kinds & LABEL;
                kinds = may_be_name ? get_suffix_kinds(prefilter, cursor, cursor + head.size, false) : 0;
                if (kinds & SECRET || detect_utf16(cursor, head.size)) found |= SC_SCAN_SECRET;
            }
            if (collector && !collect_hit(prefilter, collector, head, first, cursor, is_key, kinds, depth))
                return SC_SHAPE_INVALID;
            cursor += head.size;
        }
        while (!inner.remaining) {
            if (!depth) return cursor == end ? found : SC_SHAPE_INVALID;
            inner = outer[--depth];
        }
    }
    return SC_SHAPE_INVALID;
}

int sc_get_shape(const char *packed, size_t size) {
    return walk_payload(NULL, (const uint8_t *)packed, size, NULL) & ~SC_SCAN_BINARY;
}

int sc_may_contain_secret(const sc_prefilter *prefilter, const char *text, size_t size) {
    return prefilter->matches_all || sc_find_secret_delimiter(prefilter, text, size, 0) < size ||
           sc_find_needle(prefilter, text, size, 0).end || sc_detect_utf16(text, size);
}

int sc_scan_payload(const sc_prefilter *prefilter, const char *packed, size_t size) {
    int found = walk_payload(prefilter, (const uint8_t *)packed, size, NULL);
    if (found & SC_SHAPE_INVALID) return SC_SCAN_SECRET | SC_SCAN_BINARY;
    found &= SC_SCAN_SECRET | SC_SCAN_BINARY;
    if (size > SC_LARGE_PAYLOAD) found |= SC_SCAN_BINARY;
    if (!prefilter || found & SC_SCAN_SECRET) return found;
    /* Strings are contiguous in the payload, so one search of it covers them all. */
    return sc_may_contain_secret(prefilter, packed, size) ? found | SC_SCAN_SECRET : found;
}

sc_hits sc_find_hits(const sc_prefilter *prefilter, const char *packed, size_t size) {
    hit_collector state = {.packed = (const uint8_t *)packed};
    bool is_valid = size <= UINT32_MAX && !(walk_payload(prefilter, state.packed, size, &state) & SC_SHAPE_INVALID);
    if (!is_valid || (state.has_name && state.has_value)) state.found.count = -1;
    return state.found;
}
