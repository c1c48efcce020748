#ifndef CODETUNE_WORDS_H
#define CODETUNE_WORDS_H

#include <stdbool.h>
#include <stddef.h>

/* A keyword or an operator that SPy spells in its own way. */
typedef struct {
    const char *python;
    const char *inside;    /* Its placeholder inside a statement, or NULL. */
    const char *statement; /* The placeholder of the statement that it opens, or NULL. */
    bool wants_operand;    /* A star after it unpacks, and does not multiply. */
} Word;

/* Call this once, before any word is looked up. */
void index_words(void);

/* Return the word that a token spells, or NULL. */
const Word *find_word(const char *text, size_t length);

#endif
