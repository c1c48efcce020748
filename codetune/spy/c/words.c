/* The words of grammar.py, sorted so that those with one first character stand together. */

#include <string.h>

#include "words.h"

static const Word WORDS[] = {
    {"!=", "<ne>", NULL, true},
    {"%=", "<augmod>", NULL, true},
    {"&=", "<augand>", NULL, true},
    {"(", NULL, NULL, true},
    {"*", NULL, NULL, true},
    {"**=", "<augpow>", NULL, true},
    {"*=", "<augmul>", NULL, true},
    {"+=", "<augadd>", NULL, true},
    {",", " ", NULL, true},
    {"-=", "<augsub>", NULL, true},
    {"->", "<arrow>", NULL, true},
    {"...", "<ellipsis>", NULL, false},
    {"//", "<floordiv>", NULL, true},
    {"//=", "<augfloordiv>", NULL, true},
    {"/=", "<augdiv>", NULL, true},
    {":", NULL, NULL, true},
    {":=", NULL, NULL, true},
    {"<", "<l>", NULL, true},
    {"<<", "<lshift>", NULL, true},
    {"<<=", "<auglshift>", NULL, true},
    {"<=", "<le>", NULL, true},
    {"=", NULL, NULL, true},
    {"==", "<eq>", NULL, true},
    {">", "<g>", NULL, true},
    {">=", "<ge>", NULL, true},
    {">>", "<rshift>", NULL, true},
    {">>=", "<augrshift>", NULL, true},
    {"@=", "<augmatmul>", NULL, true},
    {"False", "<false>", NULL, false},
    {"None", "<none>", NULL, false},
    {"True", "<true>", NULL, false},
    {"[", NULL, NULL, true},
    {"^=", "<augxor>", NULL, true},
    {"and", "<and>", NULL, true},
    {"as", "<as>", NULL, true},
    {"assert", NULL, "<assert_stmt>", true},
    {"async", "<async_keyword>", NULL, true},
    {"await", "<await>", NULL, true},
    {"break", "<break>", NULL, true},
    {"case", NULL, "<case_stmt>", false},
    {"class", NULL, "<class_stmt>", true},
    {"continue", "<continue>", NULL, true},
    {"def", NULL, "<def_stmt>", true},
    {"del", NULL, "<del_stmt>", true},
    {"elif", NULL, "<elif_stmt>", true},
    {"else", "<else>", "<else_stmt>", true},
    {"except", NULL, "<except_stmt>", true},
    {"finally", NULL, "<finally_stmt>", true},
    {"for", "<for>", "<for_stmt>", true},
    {"from", "<from>", "<import_from_stmt>", true},
    {"global", "<global>", NULL, true},
    {"if", "<if>", "<if_stmt>", true},
    {"import", NULL, "<import_stmt>", true},
    {"in", "<in>", NULL, true},
    {"is", "<is>", NULL, true},
    {"lambda", "<lambda>", NULL, true},
    {"match", NULL, "<match_stmt>", false},
    {"nonlocal", "<nonlocal>", NULL, true},
    {"not", "<not>", NULL, true},
    {"or", "<or>", NULL, true},
    {"pass", "<pass>", NULL, true},
    {"raise", "<raise>", NULL, true},
    {"return", "<return>", NULL, true},
    {"try", NULL, "<try_stmt>", true},
    {"type", NULL, "<type_stmt>", false},
    {"while", NULL, "<while_stmt>", true},
    {"with", NULL, "<with_stmt>", true},
    {"yield", "<yield>", NULL, true},
    {"{", NULL, NULL, true},
    {"|=", "<augor>", NULL, true},
    {"", NULL, NULL, false},
};

static const Word *first_with[256];

void index_words(void) {
    for (const Word *word = WORDS; word->python[0]; word++) {
        unsigned char initial = (unsigned char)word->python[0];
        if (!first_with[initial]) first_with[initial] = word;
    }
}

const Word *find_word(const char *text, size_t length) {
    const Word *word = first_with[(unsigned char)text[0]];
    for (; word && word->python[0] == text[0]; word++) {
        size_t same = 1;
        while (same < length && word->python[same] == text[same]) same++;
        if (same == length && !word->python[length]) return word;
    }
    return NULL;
}
