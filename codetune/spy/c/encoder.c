/* Python to SPy, as the module codetune.spy.compiled. encoder.py is the reference, and has the same functions.

   The SPy is right only for a valid program, so each line also goes through the quick check of check.h. Where the text
   cannot be encoded, the SPy is None, and the reference then gives it or the refusal. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "lexer.h"

#define MOST_NESTED 256 /* Blocks, or `for` targets. Python itself allows 100 and 200. */

typedef struct {
    const Token *start;
    const Token *end;
} Tokens;

typedef struct {
    char *text;
    size_t length;
    size_t capacity;
    bool owes_separator; /* It is written only once it is known not to be spare. */
    bool has_failed;
} Output;

static void append(Output *out, const char *text, size_t length) {
    if (out->length + length > out->capacity) {
        size_t capacity = 2 * (out->length + length);
        char *grown = realloc(out->text, capacity);
        if (!grown) {
            out->has_failed = true;
            return;
        }
        out->text = grown;
        out->capacity = capacity;
    }
    memcpy(out->text + out->length, text, length);
    out->length += length;
}

static void settle_separator(Output *out) {
    if (out->owes_separator) append(out, "<line_sep>", strlen("<line_sep>"));
    out->owes_separator = false;
}

static void put(Output *out, const char *text) {
    settle_separator(out);
    append(out, text, strlen(text));
}

/* Write a placeholder that needs no separator before it. */
static void put_mark(Output *out, const char *placeholder) {
    out->owes_separator = false;
    put(out, placeholder);
}

static void put_token(Output *out, const Token *token) {
    settle_separator(out);
    append(out, token->text, token->length);
    if (token->kind == COMMENT) append(out, "\n", 1);
}

static inline bool starts_with(Tokens tokens, const char *text) {
    return tokens.start < tokens.end && is(tokens.start, text);
}

static Tokens after(const Token *token, Tokens tokens) { return (Tokens){token + 1, tokens.end}; }

static Tokens before(const Token *token, Tokens tokens) { return (Tokens){tokens.start, token}; }

/* Return the first token with this text, or the end. */
static inline const Token *find(Tokens tokens, const char *text) {
    while (tokens.start < tokens.end && !is(tokens.start, text)) tokens.start++;
    return tokens.start;
}

static bool has_comment(Tokens tokens) {
    for (const Token *token = tokens.start; token < tokens.end; token++) {
        if (token->kind == COMMENT) return true;
    }
    return false;
}

/* Return the closer of the bracket that opens the tokens, or the end. */
static const Token *closer_of(Tokens tokens) {
    long depth = 0;
    for (; tokens.start < tokens.end; tokens.start++) {
        depth += depth_change(tokens.start);
        if (!depth) break;
    }
    return tokens.start;
}

/* Write tokens, of which stars, commas and `in` depend on what stands around them. */
static void expression(Output *out, Tokens tokens, bool opens_with_targets) {
    long depth = 0;
    long targets[MOST_NESTED]; /* The depth of each `for` that still waits for its `in`. */
    size_t waiting = 0;
    if (opens_with_targets) targets[waiting++] = 0;
    const Token *previous = NULL;
    for (const Token *token = tokens.start; token < tokens.end; token++) {
        const char *spelled = token->word ? token->word->inside : NULL;
        bool is_in_targets = waiting && targets[waiting - 1] == depth;
        bool follows_operand = previous && !(previous->word && previous->word->wants_operand);
        depth += depth_change(token);
        if (is(token, "import") || waiting == MOST_NESTED) {
            out->has_failed = true;
            return;
        } else if (is(token, "for")) {
            targets[waiting++] = depth;
        } else if (is_in_targets && is(token, ",")) {
            spelled = ",";
        } else if (is_in_targets && is(token, "in")) {
            spelled = " ";
            waiting--;
        } else if (follows_operand && is(token, "*")) {
            spelled = "<times>";
        } else if (follows_operand && is(token, "**")) {
            spelled = "<power>";
        } else if (token->kind == STRING && previous && previous->kind == STRING) {
            put(out, "<concat>");
        }

        /* Without its space, `1 .real` would be a float. */
        bool needs_brackets = token->kind == INTEGER && starts_with(after(token, tokens), ".");
        if (needs_brackets) put(out, "(");
        if (spelled) put(out, spelled);
        else put_token(out, token);
        if (needs_brackets) put(out, ")");
        if (token->kind != COMMENT) previous = token;
    }
}

/* Write what follows `def`. The brackets of the parameters stay only if they hold a comment. */
static void signature(Output *out, Tokens tokens) {
    const Token *opener = tokens.start < tokens.end ? tokens.start + 1 : tokens.end;
    if (starts_with((Tokens){opener, tokens.end}, "[")) {
        const Token *closer = closer_of((Tokens){opener, tokens.end});
        opener = closer < tokens.end ? closer + 1 : tokens.end;
    }
    const Token *closer = closer_of((Tokens){opener, tokens.end});
    if (closer == tokens.end || closer == opener) {
        out->has_failed = true;
    } else if (has_comment((Tokens){opener, closer})) {
        expression(out, tokens, false);
    } else {
        expression(out, before(opener, tokens), false);
        put(out, " ");
        expression(out, (Tokens){opener + 1, closer}, false);
        expression(out, after(closer, tokens), false);
    }
}

static void header(Output *out, Tokens tokens) {
    if (starts_with(tokens, "async")) {
        put_mark(out, "<async_keyword>");
        tokens.start++;
    }
    const Token *first = tokens.start;
    if (first == tokens.end || !first->word || !first->word->statement) {
        out->has_failed = true;
        return;
    }
    Tokens rest = after(first, tokens);
    bool is_group = is(first, "except") && starts_with(rest, "*");
    if (is_group) rest.start++;
    put_mark(out, is_group ? "<except_group_stmt>" : first->word->statement);
    if (is(first, "def")) signature(out, rest);
    else expression(out, rest, is(first, "for"));
}

static void import_from(Output *out, Tokens tokens) {
    const Token *middle = find(tokens, "import");
    if (tokens.end - middle < 2) {
        out->has_failed = true;
        return;
    }
    Tokens module = {tokens.start + 1, middle};
    Tokens names = after(middle, tokens);
    if (starts_with(names, "(") && names.end - names.start > 2 && !has_comment(names)) {
        names.start++;
        names.end -= is(names.end - 2, ",") ? 2 : 1;
    }
    if (module.end - module.start == 1 && is(module.start, "__future__")) {
        put_mark(out, "<import_from_future_stmt>");
    } else {
        put_mark(out, "<import_from_stmt>");
        for (const Token *token = module.start; token < module.end; token++) put_token(out, token);
    }
    put(out, " ");
    expression(out, names, false);
}

static void simple_statement(Output *out, Tokens tokens) {
    const Token *first = tokens.start;
    bool is_alias = is(first, "type") && first + 1 < tokens.end && is_plain_name(first + 1);
    if (is(first, "from")) {
        import_from(out, tokens);
    } else if (is_alias || is(first, "import") || is(first, "assert") || is(first, "del")) {
        put_mark(out, first->word->statement);
        expression(out, after(first, tokens), false);
    } else {
        expression(out, tokens, false);
    }
}

static void simple_statements(Output *out, Tokens tokens) {
    bool is_first = true;
    while (tokens.start < tokens.end) {
        const Token *semicolon = find(tokens, ";");
        if (semicolon > tokens.start) {
            if (!is_first) out->owes_separator = true;
            simple_statement(out, before(semicolon, tokens));
            is_first = false;
        }
        tokens.start = semicolon < tokens.end ? semicolon + 1 : tokens.end;
    }
    if (is_first) out->has_failed = true;
}

/* Return the colon that ends a header, or the end. */
static const Token *header_colon(Tokens tokens) {
    long depth = 0;
    long open_lambdas = 0;
    for (const Token *token = tokens.start; token < tokens.end; token++) {
        depth += depth_change(token);
        if (!depth && is(token, "lambda")) open_lambdas++;
        if (!depth && is(token, ":")) {
            if (!open_lambdas) return token;
            open_lambdas--;
        }
    }
    return tokens.end;
}

static bool opens_compound(const Token *token) {
    static const char *const KEYWORDS[] = {
        "if", "elif", "else", "while", "for", "try", "except", "finally", "with", "def", "class", "async", NULL,
    };
    for (const char *const *keyword = KEYWORDS; token->word && *keyword; keyword++) {
        if (is(token, *keyword)) return true;
    }
    return false;
}

/* Write a logical line that has code, and return whether it opens a block. In a match statement, `case` is a keyword. */
static bool encode_line(Output *out, Tokens tokens, bool in_match) {
    const Token *comment = NULL;
    if (tokens.end[-1].kind == COMMENT) comment = --tokens.end;
    if (is(tokens.end - 1, ":")) {
        header(out, before(tokens.end - 1, tokens));
        if (comment) put_token(out, comment);
        put(out, "<block_start>");
        return true;
    }
    bool has_header = in_match || opens_compound(tokens.start);
    if (has_header) {
        const Token *colon = header_colon(tokens);
        header(out, before(colon, tokens));
        put(out, "<block_start>");
        tokens.start = colon < tokens.end ? colon + 1 : tokens.end;
    }
    simple_statements(out, tokens);
    if (comment) put_token(out, comment);
    if (has_header) put_mark(out, "<block_end>");
    else if (!comment) out->owes_separator = true;
    return false;
}

typedef struct {
    size_t indents[MOST_NESTED]; /* Of each header whose block is open. */
    bool is_match[MOST_NESTED];
    size_t count;
} Blocks;

static void close_blocks(Output *out, Blocks *blocks, size_t indent) {
    while (blocks->count && indent <= blocks->indents[blocks->count - 1]) {
        blocks->count--;
        put_mark(out, "<block_end>");
    }
}

static bool is_comment_line(const Lexer *lexer) { return lexer->tokens[0].kind == COMMENT; }

/* Write a run of comments on their own lines, which belong no further out than the code after them.
   The lexer has read one, from `first`. It looks ahead for that code, and then comes back. */
static void place_comments(Output *out, Blocks *blocks, Lexer *lexer, const char *first) {
    size_t count = 1;
    bool has_more;
    while ((has_more = read_line(lexer)) && is_comment_line(lexer)) count++;
    size_t next_indent = has_more ? lexer->indent : 0;
    lexer->next = first;
    for (; count && read_line(lexer); count--) {
        close_blocks(out, blocks, lexer->indent > next_indent ? lexer->indent : next_indent);
        put_token(out, lexer->tokens);
    }
}

static void encode_lines(Output *out, Check *check, const char *source) {
    Lexer lexer = {.next = source};
    Blocks blocks = {.count = 0};
    for (const char *start = source; !out->has_failed && read_line(&lexer); start = lexer.next) {
        if (is_comment_line(&lexer)) {
            place_comments(out, &blocks, &lexer, start);
            continue;
        }
        check_line(check, &lexer);
        close_blocks(out, &blocks, lexer.indent);
        Tokens tokens = {lexer.tokens, lexer.tokens + lexer.count};
        bool in_match = blocks.count && blocks.is_match[blocks.count - 1];
        if (encode_line(out, tokens, in_match)) {
            blocks.indents[blocks.count] = lexer.indent;
            blocks.is_match[blocks.count] = is(tokens.start, "match");
            if (++blocks.count == MOST_NESTED) out->has_failed = true;
        }
    }
    close_blocks(out, &blocks, 0);
    settle_separator(out);
    if (lexer.has_failed) out->has_failed = true;
    free(lexer.tokens);
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *text) {
    Py_ssize_t length;
    const char *source = PyUnicode_AsUTF8AndSize(text, &length);
    if (!source) return NULL;

    Output out = {.text = malloc((size_t)length + 1), .capacity = (size_t)length + 1};
    if (!out.text) return PyErr_NoMemory();
    out.has_failed = strlen(source) != (size_t)length;
    Check check = {.has_doubt = false};
    encode_lines(&out, &check, source);
    bool is_valid = !out.has_failed && is_surely_valid(&check);
    PyObject *spy = out.has_failed ? Py_NewRef(Py_None) : PyUnicode_DecodeUTF8(out.text, (Py_ssize_t)out.length, NULL);
    free(out.text);
    return Py_BuildValue("NO", spy, is_valid ? Py_True : Py_False);
}

static PyMethodDef FUNCTIONS[] = {
    {"encode", encode, METH_O, "Return a program's SPy or None, and whether the program is surely valid."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "codetune.spy.compiled", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit_compiled(void) {
    index_words();
    return PyModule_Create(&MODULE);
}
