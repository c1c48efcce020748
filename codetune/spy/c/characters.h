#ifndef CODETUNE_CHARACTERS_H
#define CODETUNE_CHARACTERS_H

#include <stdbool.h>
#include <string.h>

static inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

static inline bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

static inline bool is_ascii(char c) { return (unsigned char)c < 0x80; }

static inline bool is_in_name(char c) { return is_letter(c) || is_digit(c) || c == '_' || !is_ascii(c); }

static inline bool is_quote(char c) { return c == '"' || c == '\''; }

static inline bool is_line_break(char c) { return c == '\n' || c == '\r'; }

/* For a few constant characters, the compiler makes this far quicker than strchr. */
static inline bool is_one_of(char c, const char *characters) {
    for (size_t index = 0; index < strlen(characters); index++) {
        if (c == characters[index]) return true;
    }
    return false;
}

static inline bool is_all_ascii(const char *start, const char *end) {
    while (start < end && is_ascii(*start)) start++;
    return start == end;
}

#endif
