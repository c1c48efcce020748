/* Each skip_ function returns where its construct ends, or NULL if it does not. literals.py is the reference. */

#include "lexer.h"

#include <stdlib.h>
#include <string.h>

#define DEEPEST 100 /* Fields within fields. Python itself allows few more. */
#define TAB_WIDTH 8

static const char *skip_line_break(const char *at) { return at[0] == '\r' && at[1] == '\n' ? at + 2 : at + 1; }

static const char *skip_comment(const char *at) { return at + strcspn(at, "\r\n"); }

static const char *skip_name(const char *at) {
    while (is_in_name(*at)) at++;
    return at;
}

static const char *skip_digits(const char *at) {
    while (is_digit(*at) || *at == '_') at++;
    return at;
}

static const char *skip_number(const char *at) {
    if (at[0] == '0' && is_one_of(at[1], "xX")) return at + 2 + strspn(at + 2, "0123456789abcdefABCDEF_");
    if (at[0] == '0' && is_one_of(at[1], "oObB")) return skip_digits(at + 2);
    at = skip_digits(at);
    if (*at == '.') at = skip_digits(at + 1);
    if (is_one_of(*at, "eE")) {
        const char *exponent = is_one_of(at[1], "+-") ? at + 2 : at + 1;
        if (is_digit(*exponent)) at = skip_digits(exponent);
    }
    return is_one_of(*at, "jJ") ? at + 1 : at;
}

static const char *skip_sign(const char *at) {
    if (at[0] == '.') return at[1] == '.' && at[2] == '.' ? at + 3 : at + 1;
    if (at[0] == '-' && at[1] == '>') return at + 2;
    if (is_one_of(at[0], "()[]{},;~")) return at + 1;
    if (!is_one_of(at[0], "-+*/%@&|^<>=!:")) return NULL;
    const char *end = at[1] == at[0] && is_one_of(at[0], "*/<>") ? at + 2 : at + 1;
    return *end == '=' ? end + 1 : end;
}

typedef struct {
    bool is_raw;
    bool has_fields; /* As an f-string or a t-string has. */
    int depth;
} Style;

static const char *skip_string(const char *at, const char *quote, int depth);
static const char *skip_field(const char *at, Style style);

/* Tell whether the name from `start` to `end` is a string's prefix. */
static bool is_prefix(const char *start, const char *end) {
    return is_quote(*end) && end - start <= 2 && start + strspn(start, "rbuftRBUFT") == end;
}

static const char *skip_escape(const char *at, Style style) {
    if (!at[1]) return NULL;
    if (style.has_fields && is_one_of(at[1], "{}")) return at + 1;
    if (style.has_fields && !style.is_raw && at[1] == 'N' && at[2] == '{') {
        const char *end = at + 3;
        while (is_letter(*end) || is_digit(*end) || *end == '-' || *end == ' ') end++;
        if (*end == '}') return end + 1;
    }
    return skip_line_break(at + 1);
}

/* Skip what follows the colon of a field, up to and with its closing brace. */
static const char *skip_format(const char *at, Style style) {
    while (at && *at) {
        if (*at == '}') return at + 1;
        if (*at == '{') at = skip_field(at + 1, style);
        else if (*at == '\\') at = skip_escape(at, style);
        else at++;
    }
    return NULL;
}

static const char *skip_field(const char *at, Style style) {
    if (++style.depth > DEEPEST) return NULL;
    size_t open_brackets = 0;
    while (at && *at) {
        if (is_in_name(*at)) {
            const char *end = skip_name(at);
            at = is_prefix(at, end) ? skip_string(at, end, style.depth) : end;
        } else if (is_quote(*at)) {
            at = skip_string(at, at, style.depth);
        } else if (*at == '#') {
            at = skip_comment(at);
        } else if (!open_brackets && *at == ':') {
            return skip_format(at + 1, style);
        } else if (!open_brackets && is_one_of(*at, ")]}")) {
            return at + 1;
        } else {
            if (is_one_of(*at, "([{")) open_brackets++;
            if (is_one_of(*at, ")]}")) open_brackets--;
            at++;
        }
    }
    return NULL;
}

/* Skip a string whose prefix starts at `at`. */
static const char *skip_string(const char *at, const char *quote, int depth) {
    Style style = {.depth = depth};
    for (; at < quote; at++) {
        if (is_one_of(*at, "rR")) style.is_raw = true;
        if (is_one_of(*at, "fFtT")) style.has_fields = true;
    }
    bool is_triple = quote[1] == quote[0] && quote[2] == quote[0];
    size_t quote_length = is_triple ? 3 : 1;
    at += quote_length;
    while (at) {
        at += strcspn(at, is_triple ? "\"'\\{" : "\"'\\{\r\n");
        if (!*at || is_line_break(*at)) return NULL;
        if (!strncmp(at, quote, quote_length)) return at + quote_length;
        if (*at == '\\') at = skip_escape(at, style);
        else if (*at == '{' && style.has_fields) at = at[1] == '{' ? at + 2 : skip_field(at + 1, style);
        else at++;
    }
    return NULL;
}

Token token_at(const char *at) {
    Token token = {.text = at};
    const char *end;
    if (is_digit(at[0]) || (at[0] == '.' && is_digit(at[1]))) {
        end = skip_number(at);
        token.kind = end == skip_digits(at) ? INTEGER : OTHER_NUMBER;
    } else if (is_in_name(*at) || is_quote(*at)) {
        end = skip_name(at);
        token.kind = is_prefix(at, end) ? STRING : NAME;
        if (token.kind == STRING) end = skip_string(at, end, 0);
    } else if (*at == '#') {
        end = skip_comment(at);
        token.kind = COMMENT;
    } else {
        end = skip_sign(at);
        token.kind = SIGN;
    }
    if (!end) return token;
    token.length = (size_t)(end - at);
    if (token.kind == NAME || token.kind == SIGN) token.word = find_word(at, token.length);
    return token;
}

static bool add_token(Lexer *lexer, Token token) {
    if (lexer->count == lexer->capacity) {
        size_t capacity = 2 * lexer->capacity + 64;
        Token *tokens = realloc(lexer->tokens, capacity * sizeof(Token));
        if (!tokens) return false;
        lexer->tokens = tokens;
        lexer->capacity = capacity;
    }
    lexer->tokens[lexer->count++] = token;
    return true;
}

/* Pass over blank lines and the next line's indentation, and note its width. */
static const char *skip_indentation(Lexer *lexer, const char *at) {
    lexer->indent = 0;
    lexer->has_unusual_spacing = false;
    for (;; at++) {
        if (*at == ' ') {
            lexer->indent++;
        } else if (*at == '\t') {
            lexer->indent += TAB_WIDTH - lexer->indent % TAB_WIDTH;
            lexer->has_unusual_spacing = true;
        } else if (*at == '\f' || is_line_break(*at)) {
            lexer->indent = 0;
            lexer->has_unusual_spacing = *at == '\f';
        } else {
            return at;
        }
    }
}

bool read_line(Lexer *lexer) {
    const char *at = skip_indentation(lexer, lexer->next);
    long open_brackets = 0;
    lexer->count = 0;
    while (*at && (open_brackets > 0 || !is_line_break(*at))) {
        if (*at == ' ' || *at == '\t' || *at == '\f' || is_line_break(*at)) {
            at++;
        } else if (*at == '\\' && is_line_break(at[1]) && lexer->count) {
            at = skip_line_break(at + 1);
            at += strspn(at, " ");
            if (!*at || is_one_of(*at, "#\\\t\f\r\n")) lexer->has_unusual_spacing = true;
        } else {
            Token token = token_at(at);
            if (!token.length || !add_token(lexer, token)) {
                lexer->has_failed = true;
                return false;
            }
            open_brackets += depth_change(&token);
            at += token.length;
        }
    }
    lexer->next = at;
    if (open_brackets) lexer->has_failed = true;
    return lexer->count && !lexer->has_failed;
}
