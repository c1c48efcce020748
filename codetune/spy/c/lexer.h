/* Cuts Python into logical lines of tokens. A string or a comment is one token, and points into the source. */

#ifndef CODETUNE_LEXER_H
#define CODETUNE_LEXER_H

#include <stdbool.h>
#include <stddef.h>

#include "characters.h"
#include "words.h"

typedef enum { NAME, INTEGER, OTHER_NUMBER, STRING, COMMENT, SIGN } Kind;

typedef struct {
    const char *text;
    size_t length;
    Kind kind;
    const Word *word; /* NULL if it is none. */
} Token;

typedef struct {
    const char *next; /* The source ends with a null character. */
    bool has_failed;

    /* The last line that was read. */
    size_t indent;
    bool has_unusual_spacing; /* A tab or a form feed in its indentation, or a backslash that no code follows. */
    Token *tokens;
    size_t count;
    size_t capacity;
} Lexer;

/* Read the next line that is not blank. Return false at the end of the source, or after a failure. */
bool read_line(Lexer *lexer);

/* Return the token that starts here. Its length is 0 if there is none. */
Token token_at(const char *at);

static inline bool is(const Token *token, const char *text) {
    return token->length == strlen(text) && !memcmp(token->text, text, strlen(text));
}

static inline int depth_change(const Token *token) {
    char first = token->text[0];
    if (first == '(' || first == '[' || first == '{') return 1;
    return first == ')' || first == ']' || first == '}' ? -1 : 0;
}

/* Tell whether a token is a name. The keywords are the words that want an operand, and the three constants. */
static inline bool is_plain_name(const Token *token) {
    return token->kind == NAME && !(token->word && (token->word->wants_operand || token->word->inside));
}

#endif
