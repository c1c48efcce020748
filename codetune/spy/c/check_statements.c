/* Checks each logical line, and that the lines fit together. Match statements and type parameters are left in doubt. */

#include "check.h"

static bool ends_statement(const Parser *parser) { return is_at_end(parser) || sees(parser, ";"); }

static void dotted_name(Parser *parser) {
    do expect_name(parser);
    while (accept(parser, "."));
}

static void optional_alias(Parser *parser) {
    if (accept(parser, "as")) expect_name(parser);
}

static void import(Parser *parser) {
    do {
        dotted_name(parser);
        optional_alias(parser);
    } while (accept(parser, ","));
}

static void import_from(Parser *parser) {
    bool is_relative = false;
    while (accept(parser, ".") || accept(parser, "...")) is_relative = true;
    if (!is_relative || !sees(parser, "import")) dotted_name(parser);
    expect(parser, "import");
    if (accept(parser, "*")) return;
    bool has_brackets = accept(parser, "(");
    do {
        expect_name(parser);
        optional_alias(parser);
    } while (accept(parser, ",") && !(has_brackets && sees(parser, ")")));
    if (has_brackets) expect(parser, ")");
}

static bool accept_augmented_assignment(Parser *parser) {
    if (is_at_end(parser)) return false;
    const Word *word = parser->at->word;
    if (!word || !word->inside || strncmp(word->inside, "<aug", 4)) return false;
    advance(parser);
    return true;
}

static void expression_or_assignment(Parser *parser) {
    /* The full parser takes some other uses of this name for a match statement. */
    if (sees(parser, "match")) require(parser, sees_second(parser, "=") || sees_second(parser, "."));
    Shape shape = check_yield_or_expressions(parser);
    if (accept(parser, ":")) {
        require(parser, shape == SINGLE);
        check_expression(parser);
        if (accept(parser, "=")) check_yield_or_expressions(parser);
    } else if (accept_augmented_assignment(parser)) {
        require(parser, shape == SINGLE);
        check_yield_or_expressions(parser);
    } else {
        while (accept(parser, "=")) {
            require(parser, shape >= UNPACKING);
            shape = check_yield_or_expressions(parser);
        }
    }
}

static void simple_statement(Parser *parser) {
    if (accept(parser, "return")) {
        if (!ends_statement(parser)) check_expressions(parser);
    } else if (accept(parser, "import")) {
        import(parser);
    } else if (accept(parser, "from")) {
        import_from(parser);
    } else if (accept(parser, "raise")) {
        if (is_at_end(parser)) return;
        check_expression(parser);
        if (accept(parser, "from")) check_expression(parser);
    } else if (accept(parser, "assert")) {
        check_expression(parser);
        if (accept(parser, ",")) check_expression(parser);
    } else if (accept(parser, "del")) {
        require(parser, check_expressions(parser) >= SEQUENCE);
    } else if (accept(parser, "global") || accept(parser, "nonlocal")) {
        do expect_name(parser);
        while (accept(parser, ","));
    } else if (!accept(parser, "pass") && !accept(parser, "break") && !accept(parser, "continue")) {
        expression_or_assignment(parser);
    }
}

static void simple_statements(Parser *parser) {
    do simple_statement(parser);
    while (accept(parser, ";") && !is_at_end(parser));
}

static void function_header(Parser *parser) {
    expect_name(parser);
    expect(parser, "(");
    check_parameters(parser, false);
    if (accept(parser, "->")) check_expression(parser);
}

static void with_items(Parser *parser) {
    do {
        check_expression(parser);
        if (accept(parser, "as")) require(parser, check_primary(parser) >= UNPACKING);
    } while (accept(parser, ","));
}

/* Read the header of a clause that continues the statement before it, up to its colon. Return false if it is none. */
static bool accept_continuation(Parser *parser, Clause *clause) {
    if (accept(parser, "elif")) {
        require(parser, *clause == IF);
        check_named_expression(parser);
    } else if (accept(parser, "else")) {
        require(parser, *clause == IF || *clause == LOOP || *clause == EXCEPT);
        *clause = *clause == EXCEPT ? TRY_ELSE : COMPLETE;
    } else if (accept(parser, "except")) {
        require(parser, *clause == TRY || *clause == EXCEPT);
        *clause = EXCEPT;
        if (sees(parser, ":")) return true;
        check_expression(parser);
        optional_alias(parser);
    } else if (accept(parser, "finally")) {
        require(parser, *clause == TRY || *clause == EXCEPT || *clause == TRY_ELSE);
        *clause = COMPLETE;
    } else {
        return false;
    }
    return true;
}

/* Read the header that opens a compound statement, up to its colon. Return false if it is none. */
static bool accept_opening(Parser *parser, Clause *clause) {
    if (accept(parser, "async")) require(parser, sees(parser, "def") || sees(parser, "for") || sees(parser, "with"));
    if (accept(parser, "def")) {
        function_header(parser);
    } else if (accept(parser, "class")) {
        expect_name(parser);
        if (accept(parser, "(")) check_arguments(parser, false);
    } else if (accept(parser, "if")) {
        *clause = IF;
        check_named_expression(parser);
    } else if (accept(parser, "while")) {
        *clause = LOOP;
        check_named_expression(parser);
    } else if (accept(parser, "for")) {
        *clause = LOOP;
        check_loop_targets(parser);
        check_expressions(parser);
    } else if (accept(parser, "with")) {
        with_items(parser);
    } else if (accept(parser, "try")) {
        *clause = TRY;
    } else {
        return false;
    }
    return true;
}

/* Tell whether a new statement, which the parser is at, may come after this clause. */
static bool may_follow(const Parser *parser, Clause clause) {
    if (clause != DECORATOR) return clause != TRY;
    bool is_coroutine = sees(parser, "async") && sees_second(parser, "def");
    return is_coroutine || sees(parser, "def") || sees(parser, "class") || sees(parser, "@");
}

/* Check a line's tokens, and return whether a block must follow. */
static bool statement(Parser *parser, Clause *clause) {
    bool continues = accept_continuation(parser, clause);
    if (!continues) {
        require(parser, may_follow(parser, *clause));
        *clause = COMPLETE;
    }
    if (continues || accept_opening(parser, clause)) {
        expect(parser, ":");
        if (is_at_end(parser)) return true;
        simple_statements(parser);
    } else if (accept(parser, "@")) {
        *clause = DECORATOR;
        check_expression(parser);
    } else {
        simple_statements(parser);
    }
    return false;
}

static bool needs_more(Clause clause) { return clause == TRY || clause == DECORATOR; }

/* Open or close blocks, and return whether a line may have this indentation. */
static bool enter_block(Check *check, size_t indent) {
    if (check->awaits_block) {
        if (indent <= check->indents[check->innermost] || check->innermost + 1 == DEEPEST_CHECKED) return false;
        check->innermost++;
        check->indents[check->innermost] = indent;
        check->clauses[check->innermost] = COMPLETE;
    }
    for (; indent < check->indents[check->innermost]; check->innermost--) {
        if (needs_more(check->clauses[check->innermost])) return false;
    }
    return indent == check->indents[check->innermost];
}

void check_line(Check *check, const Lexer *lexer) {
    if (check->has_doubt || lexer->has_unusual_spacing || !enter_block(check, lexer->indent)) {
        check->has_doubt = true;
        return;
    }
    Parser parser = {.at = lexer->tokens, .end = lexer->tokens + lexer->count};
    check->awaits_block = statement(&parser, &check->clauses[check->innermost]);
    check->has_doubt = parser.has_doubt || !is_at_end(&parser);
}

bool is_surely_valid(Check *check) {
    /* The end of the text is like a line at the margin, which cannot follow a header without a body. */
    return !check->has_doubt && enter_block(check, 0) && !needs_more(check->clauses[0]);
}
