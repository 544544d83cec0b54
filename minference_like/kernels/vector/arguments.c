#include "arguments.h"

#include <math.h>

#include "tensors.h"

enum { MOST_HEAD_DIM = 1 << 16 }; // Far beyond any model. It keeps the sizes of scratch memory from overflowing.

static Expected input(const char *name, int dtypes, int64_t a, int64_t b, int64_t c, int64_t d) {
    return (Expected){name, dtypes, 4, {a, b, c, d}, false};
}

static Expected output(const char *name, int dtypes, int dimensions, const int64_t *shape) {
    Expected expected = {.name = name, .dtypes = dtypes, .dimensions = dimensions, .is_output = true};
    memcpy(expected.shape, shape, (size_t)dimensions * sizeof *shape);
    return expected;
}

static bool read_queries(PyObject *owners, PyObject *object, int64_t queries, Tensor *q) {
    if (!read_tensor(owners, object, input("q", FLOATS, ANY, ANY, queries, ANY), q))
        return false;
    if (q->shape[1] < 1 || q->shape[3] < 1 || q->shape[3] > MOST_HEAD_DIM)
        return refuse("q needs at least one head, with a head_dim from 1 to %d.", MOST_HEAD_DIM);
    return true;
}

static bool check_kv_heads(const Tensor *q, long long kv_heads) {
    if (kv_heads < 1 || q->shape[1] % kv_heads != 0)
        return refuse("There are %lld KV heads. They must divide the %lld heads.", kv_heads, (long long)q->shape[1]);
    return true;
}

// The tuple holds the fields of a `Packed`, in their order.
static bool read_packed(PyObject *owners, PyObject *fields, Expected expected, Stored *stored) {
    PyObject *codes, *step, *low;
    long long group, head_dim, tokens, skip;
    if (!PyArg_ParseTuple(fields, "OOOiLpLLLp", &codes, &step, &low, &stored->bits, &group, &stored->per_channel,
                          &head_dim, &tokens, &skip, &stored->floating))
        return false;
    bool known_bits = stored->bits == 8 || (!stored->floating && (stored->bits == 4 || stored->bits == 2));
    if (!known_bits || least(least(head_dim, tokens), skip) < 0 || group < 1 ||
        most(most(head_dim, tokens), most(skip, group)) > END)
        return refuse("%s is quantised in a format that does not exist. Make it with `pack`.", expected.name);
    stored->group = group;
    stored->head_dim = head_dim;
    stored->tokens = tokens;
    stored->skip = skip;

    Expected scales = expected;
    expected.dtypes = UINT8;
    if (!read_tensor(owners, codes, expected, &stored->data) || !read_tensor(owners, step, scales, &stored->step) ||
        !read_tensor(owners, low, scales, &stored->low))
        return false;
    int64_t rows = stored->per_channel ? ceiling_division(skip + tokens, group) : skip + tokens;
    int64_t columns = stored->per_channel ? head_dim : ceiling_division(head_dim, group);
    if (stored->data.shape[2] < skip + tokens || stored->data.shape[3] * 8 < head_dim * stored->bits ||
        least(stored->step.shape[2], stored->low.shape[2]) < rows ||
        least(stored->step.shape[3], stored->low.shape[3]) < columns)
        return refuse("%s has fewer codes or scales than its tokens need. Make it with `pack`.", expected.name);
    return true;
}

static bool read_stored(PyObject *owners, PyObject *object, Expected expected, Stored *stored) {
    *stored = (Stored){0};
    if (PyTuple_Check(object))
        return read_packed(owners, object, expected, stored);
    if (!read_tensor(owners, object, expected, &stored->data))
        return false;
    stored->tokens = stored->data.shape[2];
    stored->head_dim = stored->data.shape[3];
    return true;
}

// The first piece sets the number of KV heads and the size of a value.
static bool read_piece(PyObject *owners, PyObject *fields, bool is_first, Scoring *scoring, Piece *piece) {
    PyObject *keys, *values;
    long long start;
    if (!PyArg_Parse(fields, "(LOO)", &start, &keys, &values))
        return false;
    const Tensor *q = &scoring->q;
    int64_t kv_heads = is_first ? ANY : scoring->kv_heads;
    if (!read_stored(owners, keys, input("k", q->dtype, q->shape[0], kv_heads, ANY, ANY), &piece->keys))
        return false;
    kv_heads = piece->keys.data.shape[1];
    if (!read_stored(owners, values, input("v", q->dtype, q->shape[0], kv_heads, ANY, ANY), &piece->values))
        return false;
    if (is_first) {
        scoring->kv_heads = kv_heads;
        scoring->value_dim = least(piece->values.head_dim, MOST_HEAD_DIM);
    }
    if (piece->keys.head_dim != q->shape[3] || piece->values.head_dim != scoring->value_dim ||
        piece->values.tokens != piece->keys.tokens)
        return refuse("k must have the head_dim of q and the tokens of v, and all of v one head_dim.");
    if (start < 0 || start > END - piece->keys.tokens || (!is_first && start != piece[-1].stop))
        return refuse("Keys start at position %lld. Each piece must follow the one before, from 0 to %d.", start, END);
    piece->start = start;
    piece->stop = start + piece->keys.tokens;
    return check_kv_heads(q, kv_heads);
}

static bool read_pieces(PyObject *owners, PyObject *tuple, Scoring *scoring) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 1)
        return refuse("There are no keys. Pass at least one piece.");
    PyObject *memory = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(Piece));
    if (memory == NULL)
        return false;
    int failed = PyList_Append(owners, memory);
    Py_DECREF(memory);
    if (failed)
        return false;
    Piece *pieces = (void *)PyByteArray_AsString(memory);
    for (Py_ssize_t i = 0; i < count; i++)
        if (!read_piece(owners, PyTuple_GetItem(tuple, i), i == 0, scoring, &pieces[i]))
            return false;
    scoring->pieces = pieces;
    scoring->piece_count = count;
    return true;
}

static bool read_valid(PyObject *owners, PyObject *object, Scoring *scoring) {
    scoring->padded = object != Py_None;
    if (!scoring->padded)
        return true;
    Tensor *valid = &scoring->valid;
    if (!read_tensor(owners, object, (Expected){"valid", BOOL, 2, {ANY, ANY}, false}, valid))
        return false;
    long long batch = scoring->q.shape[0];
    long long seen = least(scoring->pieces[scoring->piece_count - 1].stop, scoring->offset + scoring->q.shape[2]);
    if ((valid->shape[0] != 1 && valid->shape[0] != batch) || valid->shape[1] < seen)
        return refuse("valid does not cover the keys. Pass one of [%lld, %lld].", batch, seen);
    return true;
}

static bool read_scoring(PyObject *owners, PyObject *fields, Scoring *scoring) {
    PyObject *q, *pieces, *valid;
    long long offset, window, sink, local;
    double scale, softcap;
    if (!PyArg_Parse(fields, "(OO!ddLLLLO)", &q, &PyTuple_Type, &pieces, &scale, &softcap, &offset, &window, &sink,
                     &local, &valid))
        return false;
    if (!read_queries(owners, q, ANY, &scoring->q) || !read_pieces(owners, pieces, scoring))
        return false;
    if (offset < 0 || offset > END - scoring->q.shape[2])
        return refuse("The first query is at position %lld. Queries must lie between 0 and %d.", offset, END);
    scoring->offset = offset;
    scoring->window = most(0, least(window, END));
    scoring->sink = most(0, least(sink, END));
    scoring->local = most(0, least(local, END));
    scoring->scale = (float)(scale * M_LOG2E);
    scoring->softcap = (float)(softcap * M_LOG2E);
    return read_valid(owners, valid, scoring);
}

// A tensor with a row for each list and query block. The finest of them decides how many lists there are.
static bool read_by_list(PyObject *owners, PyObject *object, Expected expected, Attention *problem, Tensor *tensor) {
    const Scoring *scoring = &problem->scoring;
    int64_t rows = problem->block_rows;
    expected.shape[2] = ceiling_division(scoring->offset % rows + scoring->q.shape[2], rows);
    if (!read_tensor(owners, object, expected, tensor))
        return false;
    long long batch = scoring->q.shape[0];
    long long heads = scoring->q.shape[1];
    long long lists = tensor->shape[1];
    if ((tensor->shape[0] != 1 && tensor->shape[0] != batch) ||
        (lists != 1 && lists != scoring->kv_heads && lists != heads))
        return refuse("%s begins with sizes [%lld, %lld]. Give it 1 or %lld rows, and 1, %lld or %lld lists.",
                      expected.name, (long long)tensor->shape[0], lists, batch, (long long)scoring->kv_heads, heads);
    problem->lists = most(problem->lists, lists);
    return true;
}

// An entry may lie outside the keys, since the kernel clips every span. One out of order would count keys twice.
static bool check_order(const int32_t *entries, int64_t count, long long span) {
    for (int64_t i = 1; i < count; i++)
        if (entries[i] < END && (entries[i - 1] >= END || entries[i] < entries[i - 1] + span))
            return refuse("BlockList.starts has %d after %d. Spans of %lld keys must ascend without overlapping, and "
                          "END may only follow them. BlockList.from_keep makes such lists.",
                          entries[i], entries[i - 1], span);
    return true;
}

static bool read_lists(PyObject *owners, PyObject *fields, Attention *problem) {
    PyObject *starts, *unread;
    long long span, rows;
    if (!PyArg_Parse(fields, "(OLLO)", &starts, &span, &rows, &unread))
        return false;
    if (least(span, rows) < 1 || most(span, rows) > END)
        return refuse("A BlockList has span=%lld and rows=%lld. Both must be from 1 to %d.", span, rows, END);
    problem->listed = true;
    problem->span = span;
    problem->block_rows = rows;
    const Tensor *lists = &problem->starts;
    if (!read_by_list(owners, starts, input("BlockList.starts", INT32, ANY, ANY, ANY, ANY), problem, &problem->starts))
        return false;
    for (int64_t row = 0; row < lists->shape[0]; row++)
        for (int64_t list = 0; list < lists->shape[1]; list++)
            for (int64_t block = 0; block < lists->shape[2]; block++)
                if (!check_order(address(lists, row, list, block), lists->shape[3], span))
                    return false;
    problem->has_unread = unread != Py_None;
    int64_t summed = problem->scoring.q.shape[3] + problem->scoring.value_dim + 1;
    Expected sums = input("BlockList.unread", FLOAT32, ANY, ANY, ANY, summed);
    return !problem->has_unread || read_by_list(owners, unread, sums, problem, &problem->unread);
}

bool read_attention(PyObject *owners, PyObject *arguments, Attention *problem) {
    PyObject *scoring, *lists, *out, *lse;
    *problem = (Attention){0};
    if (!PyArg_Parse(arguments, "(OOOO)", &scoring, &lists, &out, &lse) ||
        !read_scoring(owners, scoring, &problem->scoring))
        return false;
    problem->lists = problem->scoring.kv_heads;
    if (lists != Py_None && !read_lists(owners, lists, problem))
        return false;
    const Tensor *q = &problem->scoring.q;
    int64_t shape[] = {q->shape[0], q->shape[1], q->shape[2], problem->scoring.value_dim};
    return read_tensor(owners, out, output("out", FLOATS, 4, shape), &problem->out) &&
           read_tensor(owners, lse, output("lse", FLOAT32, 3, shape), &problem->lse);
}

static bool check_positions(const Probing *problem) {
    const Tensor *positions = &problem->positions;
    int64_t first = problem->scoring.offset;
    int64_t stop = first + problem->scoring.q.shape[2];
    for (int64_t row = 0; row < positions->shape[0]; row++)
        for (int64_t head = 0; head < positions->shape[1]; head++)
            for (int64_t block = 0; block < positions->shape[2]; block++)
                for (int64_t member = 0; member < positions->shape[3]; member++) {
                    char *of_block = address(positions, row, head, block);
                    const int32_t *probes = (void *)(of_block + member * positions->stride[3]);
                    for (int64_t i = 0; i < positions->shape[4]; i++)
                        if (probes[i] < first || probes[i] >= stop)
                            return refuse("A probe is at position %d. It must be one of the queries.", probes[i]);
                }
    return true;
}

bool read_probing(PyObject *owners, PyObject *arguments, Probing *problem) {
    PyObject *fields, *positions, *table;
    *problem = (Probing){0};
    Scoring *scoring = &problem->scoring;
    if (!PyArg_Parse(arguments, "(OOO)", &fields, &positions, &table) || !read_scoring(owners, fields, scoring))
        return false;
    int64_t group = scoring->q.shape[1] / scoring->kv_heads;
    Expected probes = {"positions", INT32, 5, {scoring->q.shape[0], scoring->kv_heads, ANY, group, ANY}, false};
    if (!read_tensor(owners, positions, probes, &problem->positions) || !check_positions(problem))
        return false;
    Expected scores = output("table", FLOAT32, 6, problem->positions.shape);
    scores.shape[5] = ANY;
    if (!read_tensor(owners, table, scores, &problem->table))
        return false;
    int64_t stop = scoring->pieces[scoring->piece_count - 1].stop;
    if (scoring->pieces[0].start % BLOCK != 0 || problem->table.shape[5] * BLOCK < stop)
        return refuse("The keys must start a block, and the table must have a column for each of their blocks.");
    return true;
}

bool read_cut(PyObject *owners, PyObject *arguments, Cut *problem) {
    PyObject *levels, *rooms, *starts, *skipped, *counts;
    long long sharing, lowest, forced;
    if (!PyArg_Parse(arguments, "(OOLLLOOO)", &levels, &rooms, &sharing, &lowest, &forced, &starts, &skipped, &counts))
        return false;
    *problem = (Cut){.sharing = sharing, .lowest_level = lowest, .forced_level = forced};
    if (!read_tensor(owners, levels, input("levels", INT16, ANY, ANY, ANY, ANY), &problem->levels))
        return false;
    const int64_t *shape = problem->levels.shape;
    if (sharing < 1 || shape[1] % sharing != 0 || lowest < 0 || lowest > forced || forced > INT16_MAX ||
        shape[3] > END / BLOCK)
        return refuse("The lists cannot share their room in that way, or the levels are out of range.");
    Expected lists = output("starts", INT32, 4, shape);
    lists.shape[3] = ANY;
    return read_tensor(owners, rooms, (Expected){"rooms", INT64, 1, {shape[2]}, false}, &problem->rooms) &&
           read_tensor(owners, starts, lists, &problem->starts) &&
           read_tensor(owners, skipped, output("skipped", BOOL, 4, shape), &problem->skipped) &&
           read_tensor(owners, counts, output("counts", INT64, 3, shape), &problem->counts);
}

bool read_rough_scoring(PyObject *owners, PyObject *arguments, RoughScoring *problem) {
    PyObject *q, *codes, *step, *low, *scores;
    if (!PyArg_Parse(arguments, "(OOOOO)", &q, &codes, &step, &low, &scores) ||
        !read_queries(owners, q, 1, &problem->q))
        return false;
    int64_t batch = problem->q.shape[0];
    if (!read_tensor(owners, codes, input("codes", UINT8 | INT16, batch, ANY, ANY, ANY), &problem->codes))
        return false;
    int64_t kv_heads = problem->codes.shape[1];
    int64_t tokens = problem->codes.shape[2];
    int64_t channels = problem->codes.shape[3] * (problem->codes.dtype == UINT8 ? 4 : 8);
    if (tokens % BLOCK != 0 || channels < problem->q.shape[3] || channels > MOST_HEAD_DIM)
        return refuse("The codes must hold whole groups of tokens and every channel. Make them with RoughKeys.of.");
    int64_t shape[] = {batch, problem->q.shape[1], tokens};
    return check_kv_heads(&problem->q, kv_heads) &&
           read_tensor(owners, step, input("step", FLOATS, batch, kv_heads, tokens / BLOCK, channels),
                       &problem->step) &&
           read_tensor(owners, low, input("low", FLOATS, batch, kv_heads, tokens / BLOCK, channels), &problem->low) &&
           read_tensor(owners, scores, output("scores", FLOAT32, 3, shape), &problem->scores);
}
