/* The compute engine: each op on one tile in local memory. A kernel fills one row of the output's last axis.
   A right shift of a negative number is taken to be arithmetic, as every C compiler for a current processor has it. */
#include "tpu_runtime.h"

/* Requantising */

static int64_t shift_round(int64_t total, int rshift, int rounding) {
    if (rounding == TPU_DOUBLE) {
        int first = rshift < 31 ? rshift : 31;
        return shift_round(shift_round(total, first, TPU_HALF_UP), rshift - first, TPU_HALF_AWAY);
    }
    int64_t unit = (int64_t)1 << rshift, below = total >> rshift, twice_rest = 2 * (total & (unit - 1));
    int tie_goes_up = rounding == TPU_HALF_UP || (rounding == TPU_HALF_AWAY ? total > 0 : (below & 1) != 0);
    return below + (twice_rest > unit || (twice_rest == unit && tie_goes_up));
}

static int64_t requantise(const tpu_op *op, int64_t total, int rshift) {
#if TPU_USES_FLOAT
    if (op->dtype[TPU_OUT] == TPU_F32) {
        float real = (float)total * tpu_float((int64_t)(127 - rshift) << 23);
        return real < tpu_float(op->low) ? op->low : real > tpu_float(op->high) ? op->high : tpu_bits(real);
    }
#endif
    return tpu_clamp(shift_round(total, rshift, op->rounding) + op->zero_point[TPU_OUT], op->low, op->high);
}

/* A section holds i64 offset[lanes], i32 multiplier[terms][lanes] and i8 rshift[lanes]. */
static int64_t finish_lane(const tpu_op *op, const unsigned char *section, int lanes, int lane, int64_t a, int64_t b) {
    int64_t total = tpu_load(section + 8 * lane, TPU_I64) + a * tpu_load(section + 8 * lanes + 4 * lane, TPU_I32);
    if (op->terms > 1) total += b * tpu_load(section + 12 * lanes + 4 * lane, TPU_I32);
    return requantise(op, total, (int)tpu_load(section + (8 + 4 * op->terms) * lanes + lane, TPU_I8));
}

/* The stored output for the tile's channel `c`, from the op's terms. An op with none gives its result as `a`. */
static int64_t finish(const tpu_tile *t, int32_t c, int64_t a, int64_t b) {
    const tpu_op *op = t->op;
    if (op->terms == 0) return a;
    if (!op->per_channel) return requantise(op, a * op->multiplier[0] + b * op->multiplier[1] + op->offset, op->rshift);
    const unsigned char *section = t->parameters + (size_t)(c / TPU_PANEL) * TPU_PANEL * (9 + 4 * op->terms);
    return finish_lane(op, section, TPU_PANEL, c % TPU_PANEL, a, b);
}

/* Rows */

typedef struct {
    const tpu_tile *tile;
    int last;                     /* the output's last axis */
    int32_t width;                /* the tile's size on it */
    int32_t index[TPU_MAX_RANK];  /* of the row within the tile; the last entry stays 0 */
    unsigned char *out;
} row;

static void put(const row *r, int32_t c, int64_t value) {
    tpu_store(r->out + (size_t)c * r->tile->out.strides[r->last], r->tile->op->dtype[TPU_OUT], value);
}

/* An arithmetic op sees its inputs less their zero points; any other sees them as they are stored. */
static int64_t operand(const tpu_tile *t, int input, const unsigned char *at) {
    return tpu_load(at, t->op->dtype[input]) - (t->op->terms ? t->op->zero_point[input] : 0);
}

static int64_t in_row(const row *r, int input, const unsigned char *start, int32_t c) {
    return operand(r->tile, input, start + (size_t)c * r->tile->in[input].strides[r->last]);
}

static const unsigned char *row_start(const row *r, int input) {
    return input < r->tile->inputs ? tpu_element(&r->tile->in[input], r->index, r->last) : NULL;
}

/* Windows. Arguments: the number of spatial axes; then for each of three, kernel, stride, dilation, padding and the
   input's size. */

typedef struct { int32_t kernel, stride, dilation, padding, size; } geometry;
enum { WINDOW_ARGUMENTS = 16 };

typedef struct {
    int axes;
    int32_t tap[3], kernel[3], dilation[3];
    int64_t first[3]; /* where tap 0 falls in the input's view */
} window;

static window window_of(const row *r) {
    window w = {(int)r->tile->arguments[0], {0}, {0}, {0}, {0}};
    for (int i = 0; i < w.axes; i++) {
        geometry g;
        memcpy(&g, r->tile->arguments + 1 + 5 * i, sizeof g);
        int axis = r->last - w.axes + i;
        int64_t start = (int64_t)r->tile->origin[axis] * g.stride - g.padding;
        w.first[i] = start + (int64_t)r->index[axis] * g.stride - tpu_clamp(start, 0, g.size - 1);
        w.kernel[i] = g.kernel;
        w.dilation[i] = g.dilation;
    }
    return w;
}

/* The input's channels at the window's present tap, or NULL in the padding. */
static const unsigned char *tap_input(const row *r, const window *w) {
    const tpu_view *x = &r->tile->in[0];
    const unsigned char *at = tpu_element(x, r->index, r->last - w->axes);
    for (int i = 0; i < w->axes; i++) {
        int axis = r->last - w->axes + i;
        int64_t position = w->first[i] + (int64_t)w->tap[i] * w->dilation[i];
        if (position < 0 || position >= x->shape[axis]) return NULL;
        at += (size_t)position * x->strides[axis];
    }
    return at;
}

static void pool(const row *r) {
    window w = window_of(r);
    int summing = r->tile->op->mode == TPU_SUM;
    for (int32_t c = 0; c < r->width; c++) {
        int64_t result = summing ? 0 : r->tile->op->low;
        do {
            const unsigned char *at = tap_input(r, &w);
            if (!at) continue;
            int64_t x = in_row(r, 0, at, c);
            result = summing ? result + x : x > result ? x : result;
        } while (tpu_advance(w.tap, w.kernel, w.axes));
        put(r, c, finish(r->tile, c, result, 0));
    }
}

/* After the window's arguments. Channels form sets of `width`, each cut into panels of `lanes`; a panel is an epilogue
   section and then weights [depth / run][lanes][run]. */
typedef struct { int32_t inputs, depthwise, width, lanes, run, epilogue_bytes, panel_bytes, weight_dtype; } conv_layout;

static int32_t weight_at(const unsigned char *weights, size_t element, int dtype) {
    if (dtype != TPU_I4) return (int32_t)tpu_load(weights + element * tpu_itemsize(dtype), dtype);
    return (((weights[element / 2] >> 4 * (element & 1)) & 15) ^ 8) - 8;
}

/* U8 by I8, the usual case, from a whole run onwards. 32 bits hold the sum of 2^15 products. */
static int32_t multiply_runs(const unsigned char *x, int32_t zero, int32_t count, const signed char *w, int lanes,
                             int64_t *sums) {
    int32_t narrow[TPU_PANEL] = {0}, done = 0;
    for (; done + 4 <= count && done < 32768; done += 4) {
        int32_t a = x[done] - zero, b = x[done + 1] - zero, c = x[done + 2] - zero, d = x[done + 3] - zero;
        for (int lane = 0; lane < lanes; lane++, w += 4) narrow[lane] += a * w[0] + b * w[1] + c * w[2] + d * w[3];
    }
    for (int lane = 0; lane < lanes; lane++) sums[lane] += narrow[lane];
    return done;
}

static void conv(const row *r) {
    const tpu_tile *t = r->tile;
    const unsigned char *panel = t->parameters;
    window w = window_of(r);
    conv_layout p;
    memcpy(&p, t->arguments + WINDOW_ARGUMENTS, sizeof p);
    int usual = t->op->dtype[0] == TPU_U8 && p.weight_dtype == TPU_I8 && p.run == 4;
    for (int32_t c = 0; c < r->width; panel += p.panel_bytes) {
        const unsigned char *weights = panel + p.epilogue_bytes;
        int32_t channel = t->origin[r->last] + c;
        int32_t first_input = (channel / p.width - t->origin[r->last] / p.width) * p.inputs;
        int used = (int)tpu_clamp(tpu_clamp(p.width - channel % p.width, 0, p.lanes), 0, r->width - c);
        int64_t sums[TPU_PANEL] = {0};
        size_t depth = 0;
        do {
            const unsigned char *at = tap_input(r, &w);
            int32_t i = 0;
            if (at && usual && depth % 4 == 0) {
                const signed char *runs = (const signed char *)weights + depth * (size_t)p.lanes;
                i = multiply_runs(at + first_input, t->op->zero_point[0], p.inputs, runs, p.lanes, sums);
            }
            for (; at && i < p.inputs; i++) {
                size_t k = depth + (size_t)i, run = (size_t)p.run, element = k / run * (size_t)p.lanes * run + k % run;
                int64_t x = p.depthwise ? 0 : in_row(r, 0, at, first_input + i);
                for (int lane = 0; lane < used; lane++, element += run)
                    sums[lane] += (p.depthwise ? in_row(r, 0, at, c + lane) : x) *
                                  weight_at(weights, element, p.weight_dtype);
            }
            depth += (size_t)p.inputs;
        } while (tpu_advance(w.tap, w.kernel, w.axes));
        for (int lane = 0; lane < used; lane++) put(r, c++, finish_lane(t->op, panel, p.lanes, lane, sums[lane], 0));
    }
}

/* Argument: whether the second matrix is transposed. */
static void matmul(const row *r) {
    const tpu_tile *t = r->tile;
    const unsigned char *a = row_start(r, 0), *b = tpu_element(&t->in[1], r->index, r->last - 1);
    size_t along = t->in[1].strides[r->last - !t->arguments[0]], across = t->in[1].strides[r->last - t->arguments[0]];
    for (int32_t c = 0; c < r->width; c++) {
        int64_t sum = 0;
        for (int32_t k = 0; k < t->in[0].shape[r->last]; k++)
            sum += in_row(r, 0, a, k) * operand(t, 1, b + (size_t)k * along + (size_t)c * across);
        put(r, c, finish(t, c, sum, 0));
    }
}

/* Arguments: the first axis that shrinks, and how many do. */
static void reduce(const row *r) {
    const tpu_tile *t = r->tile;
    int mode = t->op->mode, first = (int)t->arguments[0], axes = (int)t->arguments[1];
    int32_t index[TPU_MAX_RANK];
    memcpy(index, r->index, sizeof index);
    for (int32_t c = 0; c < r->width; c++) {
        int64_t result = 0, position = 0, best = 0;
        index[r->last] = c;
        do {
            int64_t x = operand(t, 0, tpu_element(&t->in[0], index, r->last + 1));
            if (mode == TPU_SUM) result += x;
            else if (position == 0 || (mode == TPU_MAX || mode == TPU_ARGMAX ? x > result : x < result)) {
                result = x;
                best = position;
            }
            position++;
        } while (tpu_advance(index + first, t->in[0].shape + first, axes));
        put(r, c, mode == TPU_ARGMAX || mode == TPU_ARGMIN ? best : finish(t, c, result, 0));
    }
}

/* Arguments: the axis, the taps, and the bytes of one position's indices and weights. */
static int64_t least_index(const tpu_tile *t) {
    int64_t least = INT32_MAX;
    for (int32_t position = 0; position < t->out.shape[t->arguments[0]]; position++)
        for (int32_t tap = 0; tap < t->arguments[1]; tap++) {
            int64_t index = tpu_load(t->parameters + (size_t)position * (size_t)t->arguments[2] + 4 * tap, TPU_I32);
            least = index < least ? index : least;
        }
    return least;
}

static void resample(const row *r, int64_t least) {
    const tpu_tile *t = r->tile;
    int32_t axis = t->arguments[0], taps = t->arguments[1], index[TPU_MAX_RANK];
    for (int32_t c = 0; c < r->width; c++) {
        int64_t result = 0;
        memcpy(index, r->index, sizeof index);
        index[r->last] = c;
        const unsigned char *section = t->parameters + (size_t)index[axis] * (size_t)t->arguments[2];
        for (int32_t tap = 0; tap < taps; tap++) {
            index[axis] = (int32_t)(tpu_load(section + 4 * tap, TPU_I32) - least);
            int64_t x = operand(t, 0, tpu_element(&t->in[0], index, r->last + 1));
            if (t->op->terms) result += x * tpu_load(section + 4 * (taps + tap), TPU_I32);
            else if (tap == 0 || x > result) result = x;
        }
        put(r, c, finish(t, c, result, 0));
    }
}

/* Arguments: the exponent's multiplier, shift and limit; the fraction bits of the exponent and of the term; and the
   three coefficients of a cubic for 2^-f. */
static int64_t power(const int32_t *arguments, int64_t below_maximum) {
    const int32_t bits = arguments[3], *cubic = arguments + 5;
    int64_t exponent = tpu_clamp(below_maximum, 0, arguments[2]) * arguments[0] >> arguments[1];
    int64_t one = (int64_t)1 << bits, f = exponent & (one - 1);
    int64_t fraction = one - (f * (cubic[0] - (f * (cubic[1] - (f * cubic[2] >> bits)) >> bits)) >> bits);
    return fraction << (arguments[4] - bits) >> tpu_clamp(exponent >> bits, 0, 31);
}

static int kept(const row *r, const unsigned char *mask, int32_t c) {
    return !mask || in_row(r, 1, mask, c) != 0;
}

static void softmax(const row *r) {
    const int32_t *arguments = r->tile->arguments;
    const unsigned char *x = row_start(r, 0), *mask = row_start(r, 1);
    int64_t maximum = INT32_MIN, sum = 0;
    for (int32_t c = 0; c < r->width; c++)
        if (kept(r, mask, c) && in_row(r, 0, x, c) > maximum) maximum = in_row(r, 0, x, c);
    for (int32_t c = 0; c < r->width; c++)
        if (kept(r, mask, c)) sum += power(arguments, maximum - in_row(r, 0, x, c));
    int64_t reciprocal = ((int64_t)1 << (arguments[4] + 30)) / (sum > 0 ? sum : 1);
    for (int32_t c = 0; c < r->width; c++) {
        int64_t term = kept(r, mask, c) ? power(arguments, maximum - in_row(r, 0, x, c)) * reciprocal >> 30 : 0;
        put(r, c, finish(r->tile, c, term, 0));
    }
}

/* Argument: the term's fraction bits. */
static void norm(const row *r) {
    const unsigned char *x = row_start(r, 0);
    int64_t sum = 0, squares = 0, root = 0;
    int headroom = 0;
    for (int32_t c = 0; c < r->width; c++) {
        int64_t value = in_row(r, 0, x, c);
        sum += r->tile->op->mode == TPU_CENTRE ? value : 0;
        squares += value * value;
    }
    int64_t spread = r->width * squares - sum * sum + r->tile->op->eps;
    for (; spread < (int64_t)1 << 60; spread <<= 2) headroom++;
    for (int64_t bit = (int64_t)1 << 30; bit > 0; bit >>= 1)
        if ((root + bit) * (root + bit) <= spread) root += bit;
    int64_t reciprocal = ((int64_t)1 << 60) / root;
    for (int32_t c = 0; c < r->width; c++) {
        int64_t term = (r->width * in_row(r, 0, x, c) - sum) * reciprocal >> (60 - r->tile->arguments[0] - headroom);
        put(r, c, finish(r->tile, c, term, 0));
    }
}

/* Argument: how many of an I16's low bits interpolate. */
static int64_t lookup(const tpu_tile *t, int64_t x) {
    int dtype = t->op->dtype[TPU_OUT], bits = (int)t->arguments[0];
    size_t size = tpu_itemsize(dtype);
    if (t->op->dtype[0] == TPU_U8) return tpu_load(t->parameters + (size_t)x * size, dtype);
    const unsigned char *entry = t->parameters + (size_t)((x + 32768) >> bits) * size;
    int64_t step = (int64_t)1 << bits, rest = (x + 32768) & (step - 1), low = tpu_load(entry, dtype);
    return low + (((tpu_load(entry + size, dtype) - low) * rest + step / 2) >> bits);
}

static int64_t pairwise(const tpu_op *op, int64_t a, int64_t b) {
    if (op->mode == TPU_MAX || op->mode == TPU_MIN) return (a > b) == (op->mode == TPU_MAX) ? a : b;
    a -= op->zero_point[0];
    b -= op->zero_point[1];
    return op->mode == TPU_EQ ? a == b : op->mode == TPU_NE ? a != b : op->mode == TPU_LT ? a < b : a <= b;
}

#if TPU_USES_FLOAT
/* Arguments: how many scales the integer side has, and their bits. */
static int64_t convert(const tpu_tile *t, int32_t channel, int64_t x) {
    const tpu_op *op = t->op;
    float scale = tpu_float(t->arguments[1 + (t->arguments[0] > 1 ? channel : 0)]);
    if (op->dtype[0] != TPU_F32) return tpu_bits((float)(x - op->zero_point[0]) * scale);
    if (op->dtype[TPU_OUT] == TPU_F32) return x;
    return tpu_quantise(tpu_float(x), scale, op->zero_point[TPU_OUT], op->low, op->high);
}
#endif

static void elementwise(const row *r) {
    const tpu_tile *t = r->tile;
    const unsigned char *x = row_start(r, 0), *y = row_start(r, 1), *z = row_start(r, 2);
    for (int32_t c = 0; c < r->width; c++) {
        int64_t a = in_row(r, 0, x, c), b = y ? in_row(r, 1, y, c) : 0, result;
        switch (t->op->kind) {
        case TPU_MUL: result = finish(t, c, a * b, 0); break;
        case TPU_DIV: result = finish(t, c, a * ((int64_t)1 << t->arguments[0]) / (b ? b : 1), 0); break;
        case TPU_PAIRWISE: result = pairwise(t->op, a, b); break;
        case TPU_SELECT: result = a || !z ? b : in_row(r, 2, z, c); break;
        case TPU_LOOKUP: result = lookup(t, a); break;
#if TPU_USES_FLOAT
        case TPU_CONVERT: result = convert(t, t->origin[r->last] + c, a); break;
#endif
        default: result = finish(t, c, a, b);
        }
        put(r, c, result);
    }
}

void tpu_compute(const tpu_tile *tile) {
    row r = {tile, tile->out.rank - 1, tile->out.shape[tile->out.rank - 1], {0}, NULL};
    int64_t least = tile->op->kind == TPU_RESAMPLE ? least_index(tile) : 0;
    do {
        r.out = tpu_element(&tile->out, r.index, r.last);
        switch (tile->op->kind) {
        case TPU_CONV: conv(&r); break;
        case TPU_POOL: pool(&r); break;
        case TPU_MATMUL: matmul(&r); break;
        case TPU_REDUCE: reduce(&r); break;
        case TPU_RESAMPLE: resample(&r, least); break;
        case TPU_SOFTMAX: softmax(&r); break;
        case TPU_NORM: norm(&r); break;
        default: elementwise(&r);
        }
    } while (tpu_advance(r.index, tile->out.shape, r.last));
}
