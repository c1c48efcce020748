/* Cuts Python into logical lines of tokens. A string or a comment is one token, and points into the source. */

#ifndef CODETUNE_LEXER_H
#define CODETUNE_LEXER_H

#include <stdbool.h>
#include <stddef.h>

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
    Token *tokens;
    size_t count;
    size_t capacity;
} Lexer;

/* Read the next line that is not blank. Return false at the end of the source, or after a failure. */
bool read_line(Lexer *lexer);

#endif
