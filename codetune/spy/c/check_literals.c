/* The lexer finds where a number or a string ends. These functions look inside. */

#include "check.h"

#define HEX_DIGITS "0123456789abcdefABCDEF"
#define LONGEST_FIELD 64 /* In tokens. */

static bool is_hex_digit(char c) { return is_one_of(c, HEX_DIGITS); }

/* Tell whether each underscore stands between two digits. */
static bool has_proper_underscores(const char *at, const char *end, bool is_a_digit(char)) {
    for (; at < end; at++) {
        if (*at == '_' && !(is_a_digit(at[-1]) && is_a_digit(at[1]))) return false;
    }
    return true;
}

static bool is_valid_number(const Token *token) {
    const char *start = token->text;
    const char *end = start + token->length;
    if (is_in_name(*end)) return false; /* As in `1if`. */
    if (start[0] == '0' && is_one_of(start[1], "xXoObB")) {
        const char *digits = HEX_DIGITS "_";
        if (is_one_of(start[1], "oO")) digits = "01234567_";
        if (is_one_of(start[1], "bB")) digits = "01_";
        bool has_only_digits = start + 2 + strspn(start + 2, digits) == end;
        return token->length > 2 && has_only_digits && has_proper_underscores(start, end, is_hex_digit);
    }
    bool is_old_octal = token->kind == INTEGER && start[0] == '0' && strspn(start, "0") < token->length;
    return !is_old_octal && has_proper_underscores(start, end, is_digit);
}

void check_number(Parser *parser) {
    require(parser, is_valid_number(parser->at));
    advance(parser);
}

/* What stands between a string's quotes. */
typedef struct {
    const char *start;
    const char *end;
    bool is_raw;
    bool is_bytes;
    bool has_fields;
    bool has_valid_prefix;
} Body;

static Body body_of(const Token *token) {
    Body body = {.start = token->text};
    for (; !is_quote(*body.start); body.start++) {
        if (is_one_of(*body.start, "rR")) body.is_raw = true;
        if (is_one_of(*body.start, "bB")) body.is_bytes = true;
        if (is_one_of(*body.start, "fF")) body.has_fields = true;
    }
    if (body.start - token->text == 2) body.has_valid_prefix = body.is_raw && (body.is_bytes || body.has_fields);
    else body.has_valid_prefix = !is_one_of(token->text[0], "tT");
    bool is_triple = token->length >= 6 && body.start[1] == body.start[0] && body.start[2] == body.start[0];
    size_t quote_length = is_triple ? 3 : 1;
    body.start += quote_length;
    body.end = token->text + token->length - quote_length;
    return body;
}

/* Each skip_ function returns where its construct ends, or NULL if it is in doubt. */

static const char *skip_escape(const char *at, Body body) {
    char letter = at[1];
    if (body.has_fields && is_one_of(letter, "{}")) return at + 1;
    if (body.is_raw) return at + 2;
    size_t needed_digits = 0;
    if (letter == 'x') needed_digits = 2;
    if (letter == 'u') needed_digits = 4;
    if (letter == 'U') needed_digits = 8;
    for (size_t index = 0; index < needed_digits; index++) {
        if (!is_hex_digit(at[2 + index])) return NULL;
    }
    bool is_beyond_unicode = letter == 'U' && strncmp(at + 2, "000", 3) && strncmp(at + 2, "0010", 4);
    bool names_a_character = letter == 'N';
    return is_beyond_unicode || names_a_character ? NULL : at + 2;
}

/* Skip the expression that opens a field. */
static const char *skip_expression(const char *at, int depth) {
    Token tokens[LONGEST_FIELD];
    size_t count = 0;
    int open_brackets = 0;
    for (at += strspn(at, " "); count < LONGEST_FIELD; at += strspn(at, " ")) {
        bool is_comparison = is_one_of(at[0], "!=") && at[1] == '=';
        if (!open_brackets && is_one_of(*at, "}:!=") && !is_comparison) {
            Parser parser = {.at = tokens, .end = tokens + count, .depth = depth + 1};
            check_expressions(&parser);
            return is_at_end(&parser) && !parser.has_doubt ? at : NULL;
        }
        Token token = token_at(at);
        if (!token.length || token.kind == COMMENT) return NULL;
        open_brackets += depth_change(&token);
        tokens[count++] = token;
        at += token.length;
    }
    return NULL;
}

/* Skip a field such as `{a=!r:>{width}}`, from behind its opening brace. */
static const char *skip_field(const char *at, int depth, bool is_in_format) {
    at = skip_expression(at, depth);
    if (!at) return NULL;
    if (*at == '=') at += 1 + strspn(at + 1, " ");
    if (*at == '!' && is_one_of(at[1], "rsa")) at += 2;
    if (*at == ':') {
        at++;
        while (at && *at && !is_one_of(*at, "}\"'\\\r\n")) {
            if (*at != '{') at++;
            else at = is_in_format || at[1] == '{' ? NULL : skip_field(at + 1, depth, true);
        }
    }
    return at && *at == '}' ? at + 1 : NULL;
}

static bool is_valid_body(Body body, int depth) {
    if (!body.has_valid_prefix || (body.is_bytes && !is_all_ascii(body.start, body.end))) return false;
    const char *at = body.start;
    while (at && at < body.end) {
        if (!body.has_fields) { /* Then only escapes matter, and memchr finds them quickly. */
            at = memchr(at, '\\', (size_t)(body.end - at));
            if (!at) return true;
        }
        if (*at == '\\') at = skip_escape(at, body);
        else if (is_one_of(*at, "{}") && at[1] == at[0]) at += 2;
        else if (*at == '{') at = skip_field(at + 1, depth, false);
        else if (*at == '}') return false;
        else at++;
    }
    return at == body.end;
}

/* Check a run of strings, which Python joins. */
void check_strings(Parser *parser) {
    bool is_bytes = body_of(parser->at).is_bytes;
    while (!is_at_end(parser) && parser->at->kind == STRING) {
        Body body = body_of(parser->at);
        require(parser, body.is_bytes == is_bytes && is_valid_body(body, parser->depth));
        advance(parser);
    }
}
