/* A quick syntax check, which knows everyday Python and doubts the rest.

   It never refuses a text. One that it doubts goes to the full parser in syntax.py, so a missing rule costs only time.
   The one thing that it must not do is pass a text which that parser would refuse. */

#ifndef CODETUNE_CHECK_H
#define CODETUNE_CHECK_H

#include "lexer.h"

/* Blocks, and levels of an expression. The full parser counts both together, and refuses more than 202. */
#define DEEPEST_CHECKED 50

/* Reads one logical line, or one field of an f-string. */
typedef struct {
    const Token *at; /* Never a comment. */
    const Token *end;
    int depth;
    bool has_doubt;
} Parser;

/* What may be done to an expression. Each allows all that those before it do. */
typedef enum {
    VALUE,
    UNPACKING, /* `a, *b` can be assigned to. */
    SEQUENCE,  /* `a, b` can also be deleted. */
    SINGLE,    /* `a`, `a.b` and `a[b]` can also be annotated, or added to. */
} Shape;

/* The last statement of a block, as far as it limits the next one. */
typedef enum { COMPLETE, DECORATOR, IF, LOOP, TRY, EXCEPT, TRY_ELSE } Clause;

/* The state of the check between lines. It starts as all zeros. */
typedef struct {
    size_t indents[DEEPEST_CHECKED];
    Clause clauses[DEEPEST_CHECKED];
    int innermost;
    bool awaits_block;
    bool has_doubt;
} Check;

/* check_statements.c */
void check_line(Check *check, const Lexer *lexer);
bool is_surely_valid(Check *check); /* Call this after the last line. */

/* check_expressions.c */
Shape check_expression(Parser *parser);
Shape check_named_expression(Parser *parser);
Shape check_expressions(Parser *parser);
Shape check_yield_or_expressions(Parser *parser);
Shape check_primary(Parser *parser);
void check_loop_targets(Parser *parser);
void check_arguments(Parser *parser, bool allows_generator);
void check_parameters(Parser *parser, bool is_lambda);

/* check_literals.c */
void check_number(Parser *parser);
void check_strings(Parser *parser);

/* A doubt also ends the line, so that every loop stops and no caller needs to look for it. */
static inline void doubt(Parser *parser) {
    parser->has_doubt = true;
    parser->at = parser->end;
}

static inline void require(Parser *parser, bool condition) {
    if (!condition) doubt(parser);
}

static inline bool is_at_end(const Parser *parser) { return parser->at == parser->end; }

static inline void advance(Parser *parser) {
    if (!is_at_end(parser)) parser->at++;
    while (!is_at_end(parser) && parser->at->kind == COMMENT) parser->at++;
}

static inline bool sees(const Parser *parser, const char *text) { return !is_at_end(parser) && is(parser->at, text); }

/* Tell whether the token after the next one has this text. */
static inline bool sees_second(const Parser *parser, const char *text) {
    return parser->end - parser->at > 1 && is(parser->at + 1, text);
}

static inline bool accept(Parser *parser, const char *text) {
    if (!sees(parser, text)) return false;
    advance(parser);
    return true;
}

static inline void expect(Parser *parser, const char *text) { require(parser, accept(parser, text)); }

static inline void expect_name(Parser *parser) {
    const Token *name = parser->at;
    require(parser, !is_at_end(parser) && is_plain_name(name) && is_all_ascii(name->text, name->text + name->length));
    advance(parser);
}

#endif
