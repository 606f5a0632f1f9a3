/* Dispatch and combine by packing and MPI_Alltoallv, in two methods:
 *
 *   per-expert  A row travels for each choice, and is weighted where its token lives. That is how
 *               frameworks do it on an all-to-all.
 *   per-rank    A token travels once to each rank, which adds up its own experts' rows. That is
 *               Weftlink's algorithm, written on MPI.
 *
 * Nothing is allocated in a call. A rank's rows for itself bypass MPI, and are not packed. */
#include <mpi.h>

#include "experts.h"

/* One choice of one token. `slot` is the place of its row among those that the receiver gets. */
typedef struct {
    int32_t slot, token, expert;
    float weight;
} entry;

/* By rank: how many, and from where in the buffer. */
typedef struct {
    int count[EXPERTS], start[EXPERTS];
} blocks;

static int rank, ranks, tokens, local_experts, is_per_rank;
static MPI_Datatype row_type, entry_type;
static blocks rows_out, rows_in, entries_out, entries_in;
static entry *sent, *received;
static bf16 *outbox, *inbox;
/* The row of each received entry, and the sent entry of each choice. */
static int *row_of, *entry_of;

int experts_start(const char *method, int own_rank, int size, int count) {
    rank = own_rank, ranks = size, tokens = count, local_experts = EXPERTS / size;
    is_per_rank = !strcmp(method, "per-rank");
    size_t most = (size_t)tokens * TOP_K;
    sent = allocate(most * sizeof *sent), received = allocate(ranks * most * sizeof *received);
    entry_of = allocate(most * sizeof *entry_of), row_of = allocate(ranks * most * sizeof *row_of);
    outbox = allocate(most * ROW_BYTES), inbox = allocate(ranks * most * ROW_BYTES);
    MPI_Type_contiguous(ROW_BYTES, MPI_BYTE, &row_type);
    MPI_Type_contiguous(sizeof(entry), MPI_BYTE, &entry_type);
    MPI_Type_commit(&row_type), MPI_Type_commit(&entry_type);
    return is_per_rank || !strcmp(method, "per-expert");
}

void experts_finish(void) {
    MPI_Type_free(&row_type), MPI_Type_free(&entry_type);
    free(sent), free(received), free(entry_of), free(row_of), free(outbox), free(inbox);
}

static void lay_out(blocks *all) {
    for (int r = 0, next = 0; r < ranks; next += all->count[r++]) all->start[r] = next;
}

static void exchange(const void *from, const blocks *out, void *to, const blocks *in, MPI_Datatype type) {
    MPI_Alltoallv(from, out->count, out->start, type, to, in->count, in->start, type, MPI_COMM_WORLD);
}

static bf16 *row_at(const bf16 *rows, size_t index) { return (bf16 *)rows + index * HIDDEN; }

/* In one pass, with the sums in vector registers. */
static void weighted_sum(bf16 *restrict sum, const bf16 *const *terms, const float *weights, int count) {
    enum { LANES = 64 };
    for (int first = 0; first < HIDDEN; first += LANES) {
        float total[LANES] = {0};
        for (int term = 0; term < count; term++)
            for (int lane = 0; lane < LANES; lane++) total[lane] += weights[term] * widen(terms[term][first + lane]);
        for (int lane = 0; lane < LANES; lane++) sum[first + lane] = narrow(total[lane]);
    }
}

static void describe(const int32_t *choices, const float *weights) {
    int next[EXPERTS], last_token[EXPERTS], out[EXPERTS][2], in[EXPERTS][2];
    for (int r = 0; r < ranks; r++) entries_out.count[r] = rows_out.count[r] = 0, last_token[r] = -1;
    for (int at = 0; at < tokens * TOP_K; at++) entries_out.count[choices[at] / local_experts]++;
    lay_out(&entries_out);
    memcpy(next, entries_out.start, ranks * sizeof *next);
    for (int at = 0; at < tokens * TOP_K; at++) {
        int to = choices[at] / local_experts, token = at / TOP_K;
        rows_out.count[to] += !is_per_rank || last_token[to] != token;
        last_token[to] = token;
        entry_of[at] = next[to]++;
        sent[entry_of[at]] = (entry){rows_out.count[to] - 1, token, choices[at] % local_experts, weights[at]};
    }
    rows_out.count[rank] = 0;
    for (int r = 0; r < ranks; r++) out[r][0] = rows_out.count[r], out[r][1] = entries_out.count[r];
    MPI_Alltoall(out, 2, MPI_INT, in, 2, MPI_INT, MPI_COMM_WORLD);
    for (int r = 0; r < ranks; r++) rows_in.count[r] = in[r][0], entries_in.count[r] = in[r][1];
    lay_out(&rows_out), lay_out(&rows_in), lay_out(&entries_in);
    exchange(sent, &entries_out, received, &entries_in, entry_type);
}

#define FOR_ENTRIES(at, all, r) for (int at = (all).start[r]; at < (all).start[r] + (all).count[r]; at++)

static const int32_t *last_choices;

void experts_dispatch(const bf16 *input, const int32_t *choices, const float *weights, bf16 *rows, size_t *counts) {
    describe(last_choices = choices, weights);
    for (int to = 0, packed = 0; to < ranks; to++)
        FOR_ENTRIES(at, entries_out, to)
            if (to != rank && rows_out.start[to] + sent[at].slot == packed)
                memcpy(row_at(outbox, packed++), row_at(input, sent[at].token), ROW_BYTES);
    exchange(outbox, &rows_out, inbox, &rows_in, row_type);

    size_t next[EXPERTS];
    memset(counts, 0, local_experts * sizeof *counts);
    for (int from = 0; from < ranks; from++) FOR_ENTRIES(at, entries_in, from) counts[received[at].expert]++;
    for (size_t expert = 0, row = 0; expert < (size_t)local_experts; row += counts[expert++]) next[expert] = row;
    for (int from = 0; from < ranks; from++)
        FOR_ENTRIES(at, entries_in, from) {
            const entry *it = &received[at];
            const bf16 *row = from == rank ? row_at(input, it->token) : row_at(inbox, rows_in.start[from] + it->slot);
            memcpy(row_at(rows, row_of[at] = next[it->expert]++), row, ROW_BYTES);
        }
}

void experts_combine(const bf16 *rows, bf16 *output) {
    const bf16 *terms[TOP_K];
    float weights[TOP_K];
    for (int from = 0; from < ranks; from++) {
        int count = 0, end = entries_in.start[from] + entries_in.count[from];
        for (int at = entries_in.start[from]; from != rank && at < end; at++) {
            bf16 *packed = row_at(inbox, rows_in.start[from] + received[at].slot);
            if (!is_per_rank) {
                memcpy(packed, row_at(rows, row_of[at]), ROW_BYTES);
                continue;
            }
            terms[count] = row_at(rows, row_of[at]), weights[count++] = received[at].weight;
            if (at + 1 == end || received[at + 1].slot != received[at].slot) weighted_sum(packed, terms, weights, count), count = 0;
        }
    }
    exchange(inbox, &rows_in, outbox, &rows_out, row_type);

    for (int token = 0; token < tokens; token++) {
        int count = 0;
        for (int choice = token * TOP_K; choice < (token + 1) * TOP_K; choice++) {
            int to = last_choices[choice] / local_experts, at = entry_of[choice], earlier = 0;
            terms[count] = to == rank ? row_at(rows, row_of[entries_in.start[rank] + at - entries_out.start[rank]])
                                      : row_at(outbox, rows_out.start[to] + sent[at].slot);
            weights[count] = is_per_rank && to != rank ? 1 : sent[at].weight;
            while (terms[earlier] != terms[count]) earlier++;
            count += earlier == count;
        }
        weighted_sum(row_at(output, token), terms, weights, count);
    }
}
