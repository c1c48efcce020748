/* No tree is built, so operators need no precedence: all that matters is what may follow what. */

#include "check.h"

typedef Shape Rule(Parser *parser);

static Shape weaker(Shape one, Shape other) { return one < other ? one : other; }

/* Count a bracket or an operator as a level of nesting, until the expression that has it ends. */
static void descend(Parser *parser) { require(parser, ++parser->depth < DEEPEST_CHECKED); }

static bool accept_arithmetic(Parser *parser) {
    if (is_at_end(parser)) return false;
    const Token *token = parser->at;
    bool is_short = token->length == 1 && is_one_of(token->text[0], "+-*/%@&|^");
    if (!is_short && !is(token, "**") && !is(token, "//") && !is(token, "<<") && !is(token, ">>")) return false;
    advance(parser);
    return true;
}

static bool accept_comparison(Parser *parser) {
    if (is_at_end(parser) || !parser->at->word) return false;
    if (accept(parser, "is")) {
        accept(parser, "not");
        return true;
    }
    if (accept(parser, "not")) {
        expect(parser, "in");
        return true;
    }
    return accept(parser, "==") || accept(parser, "!=") || accept(parser, "in") || accept(parser, "<") ||
           accept(parser, ">") || accept(parser, "<=") || accept(parser, ">=");
}

static Shape operand(Parser *parser) {
    Shape most = SINGLE;
    while (accept(parser, "-") || accept(parser, "+") || accept(parser, "~")) {
        descend(parser);
        most = VALUE;
    }
    if (accept(parser, "await")) {
        descend(parser);
        most = VALUE;
    }
    return weaker(check_primary(parser), most);
}

static Shape arithmetic(Parser *parser) {
    Shape shape = operand(parser);
    while (accept_arithmetic(parser)) {
        descend(parser);
        operand(parser);
        shape = VALUE;
    }
    return shape;
}

static Shape comparison(Parser *parser) {
    Shape most = SINGLE;
    while (accept(parser, "not")) {
        descend(parser);
        most = VALUE;
    }
    Shape shape = weaker(arithmetic(parser), most);
    while (accept_comparison(parser)) {
        descend(parser);
        arithmetic(parser);
        shape = VALUE;
    }
    return shape;
}

static Shape condition(Parser *parser) {
    Shape shape = comparison(parser);
    while (accept(parser, "and") || accept(parser, "or")) {
        descend(parser);
        comparison(parser);
        shape = VALUE;
    }
    return shape;
}

Shape check_expression(Parser *parser) {
    Shape shape = VALUE;
    int outer_depth = parser->depth;
    descend(parser);
    if (accept(parser, "lambda")) {
        check_parameters(parser, true);
        check_expression(parser);
    } else {
        shape = condition(parser);
    }
    if (accept(parser, "if")) {
        condition(parser);
        expect(parser, "else");
        check_expression(parser);
        shape = VALUE;
    }
    parser->depth = outer_depth;
    return shape;
}

Shape check_named_expression(Parser *parser) {
    if (!sees_second(parser, ":=")) return check_expression(parser);
    expect_name(parser);
    expect(parser, ":=");
    check_expression(parser);
    return VALUE;
}

/* Lists of items */

static bool ends_items(const Parser *parser) {
    if (is_at_end(parser) || sees(parser, "in")) return true;
    return parser->at->length == 1 && is_one_of(parser->at->text[0], ")]}=:;");
}

static Shape item_or_star(Parser *parser, Rule item) {
    if (!accept(parser, "*")) return item(parser);
    return weaker(arithmetic(parser), UNPACKING);
}

/* Read the items after a first one, which had this shape. */
static Shape further_items(Parser *parser, Rule item, Shape shape) {
    while (accept(parser, ",")) {
        shape = weaker(shape, SEQUENCE);
        if (!ends_items(parser)) shape = weaker(shape, item_or_star(parser, item));
    }
    return shape;
}

static Shape items(Parser *parser, Rule item) {
    bool is_starred = sees(parser, "*");
    Shape shape = item_or_star(parser, item);
    if (is_starred) require(parser, sees(parser, ","));
    return further_items(parser, item, shape);
}

Shape check_expressions(Parser *parser) { return items(parser, check_expression); }

Shape check_yield_or_expressions(Parser *parser) {
    if (!accept(parser, "yield")) return check_expressions(parser);
    if (accept(parser, "from")) check_expression(parser);
    else if (!ends_items(parser)) check_expressions(parser);
    return VALUE;
}

void check_loop_targets(Parser *parser) {
    require(parser, items(parser, check_primary) >= UNPACKING);
    expect(parser, "in");
}

static bool accept_comprehension(Parser *parser) {
    if (!sees(parser, "for") && !sees(parser, "async")) return false;
    descend(parser);
    while (sees(parser, "for") || sees(parser, "async")) {
        accept(parser, "async");
        expect(parser, "for");
        check_loop_targets(parser);
        condition(parser);
        while (accept(parser, "if")) condition(parser);
    }
    return true;
}

/* Brackets. Each function starts behind the opener, and reads the closer. */

static Shape parenthesized(Parser *parser) {
    if (accept(parser, ")")) return SEQUENCE;
    Shape shape;
    if (sees(parser, "yield") || sees(parser, "*")) {
        shape = check_yield_or_expressions(parser);
    } else {
        shape = check_named_expression(parser);
        shape = accept_comprehension(parser) ? VALUE : further_items(parser, check_named_expression, shape);
    }
    expect(parser, ")");
    return weaker(shape, SEQUENCE);
}

static Shape list(Parser *parser) {
    if (accept(parser, "]")) return SEQUENCE;
    bool is_starred = sees(parser, "*");
    Shape shape = item_or_star(parser, check_named_expression);
    shape = !is_starred && accept_comprehension(parser) ? VALUE : further_items(parser, check_named_expression, shape);
    expect(parser, "]");
    return weaker(shape, SEQUENCE);
}

static void dict_item(Parser *parser) {
    if (accept(parser, "**")) {
        arithmetic(parser);
    } else {
        check_expression(parser);
        expect(parser, ":");
        check_expression(parser);
    }
}

static void dict_or_set(Parser *parser) {
    if (accept(parser, "}")) return;
    bool is_dict = sees(parser, "**");
    bool is_starred = is_dict || sees(parser, "*");
    if (is_dict) dict_item(parser);
    else item_or_star(parser, check_expression);
    if (!is_starred && accept(parser, ":")) {
        is_dict = true;
        check_expression(parser);
    }
    if (is_starred || !accept_comprehension(parser)) {
        while (accept(parser, ",") && !sees(parser, "}")) {
            if (is_dict) dict_item(parser);
            else item_or_star(parser, check_expression);
        }
    }
    expect(parser, "}");
}

static void optional_bound(Parser *parser) {
    if (!sees(parser, ":") && !sees(parser, ",") && !sees(parser, "]")) check_expression(parser);
}

static void subscript(Parser *parser) {
    do {
        if (!sees(parser, ":")) check_expression(parser);
        if (accept(parser, ":")) optional_bound(parser);
        if (accept(parser, ":")) optional_bound(parser);
    } while (accept(parser, ",") && !sees(parser, "]"));
    expect(parser, "]");
}

void check_arguments(Parser *parser, bool allows_generator) {
    bool follows_keyword = false;
    bool follows_mapping = false;
    while (!sees(parser, ")")) {
        if (accept(parser, "**")) {
            follows_keyword = true;
            follows_mapping = true;
            check_expression(parser);
        } else if (accept(parser, "*")) {
            require(parser, !follows_mapping);
            check_expression(parser);
        } else if (sees_second(parser, "=")) {
            follows_keyword = true;
            expect_name(parser);
            expect(parser, "=");
            check_expression(parser);
        } else {
            require(parser, !follows_keyword);
            check_named_expression(parser);
            if (allows_generator && accept_comprehension(parser)) break;
        }
        allows_generator = false; /* It must be the only argument. */
        if (!accept(parser, ",")) break;
    }
    expect(parser, ")");
}

static void parameter(Parser *parser, bool is_lambda) {
    expect_name(parser);
    if (!is_lambda && accept(parser, ":")) check_expression(parser);
}

void check_parameters(Parser *parser, bool is_lambda) {
    bool allows_slash = false;
    bool follows_slash = false;
    bool follows_star = false;
    bool follows_default = false;
    bool needs_parameter = false; /* As a lone star does. */
    while (!sees(parser, is_lambda ? ":" : ")")) {
        if (accept(parser, "**")) {
            parameter(parser, is_lambda);
            accept(parser, ",");
            break;
        } else if (accept(parser, "/")) {
            require(parser, allows_slash && !follows_slash && !follows_star);
            follows_slash = true;
        } else if (accept(parser, "*")) {
            require(parser, !follows_star);
            follows_star = true;
            needs_parameter = sees(parser, ",");
            if (!needs_parameter) parameter(parser, is_lambda);
        } else {
            parameter(parser, is_lambda);
            bool has_default = accept(parser, "=");
            if (has_default) check_expression(parser);
            require(parser, has_default || !follows_default || follows_star);
            follows_default = has_default;
            allows_slash = true;
            needs_parameter = false;
        }
        if (!accept(parser, ",")) break;
    }
    require(parser, !needs_parameter);
    expect(parser, is_lambda ? ":" : ")");
}

static Shape bracketed(Parser *parser) {
    Shape shape = VALUE;
    descend(parser);
    if (accept(parser, "(")) shape = parenthesized(parser);
    else if (accept(parser, "[")) shape = list(parser);
    else if (accept(parser, "{")) dict_or_set(parser);
    else doubt(parser);
    return shape;
}

static bool accept_constant(Parser *parser) {
    return accept(parser, "None") || accept(parser, "True") || accept(parser, "False") || accept(parser, "...");
}

static Shape atom(Parser *parser) {
    if (is_at_end(parser)) {
        doubt(parser);
    } else if (is_plain_name(parser->at)) {
        expect_name(parser);
        return SINGLE;
    } else if (parser->at->kind == STRING) {
        check_strings(parser);
    } else if (parser->at->kind == INTEGER || parser->at->kind == OTHER_NUMBER) {
        check_number(parser);
    } else if (!accept_constant(parser)) {
        return bracketed(parser);
    }
    return VALUE;
}

Shape check_primary(Parser *parser) {
    Shape shape = atom(parser);
    while (true) {
        if (accept(parser, ".")) {
            expect_name(parser);
            shape = SINGLE;
        } else if (accept(parser, "(")) {
            check_arguments(parser, true);
            shape = VALUE;
        } else if (accept(parser, "[")) {
            subscript(parser);
            shape = SINGLE;
        } else {
            return shape;
        }
    }
}
