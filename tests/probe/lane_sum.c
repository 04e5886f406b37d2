// A float16 sum in the shape that the Cactus engine once had: the row is split among threads, each adds
// its share in eight lanes, and the lanes, the tails and the shares are combined in double.
// Build with -DLANE=_Float16 for that sum, and with -DLANE=float for its fix.
#include <pthread.h>
#include <stddef.h>

enum { LANES = 8, THREADS = 4, SHORTEST_SPLIT = 10000 };

typedef struct {
    const _Float16 *terms;
    size_t count;
    double sum;
} Share;

static void *add_share(void *pointer) {
    Share *share = pointer;
    LANE lanes[LANES] = {0};
    size_t i = 0;
    for (; i + LANES <= share->count; i += LANES)
        for (int lane = 0; lane < LANES; lane++) lanes[lane] = (LANE)(lanes[lane] + share->terms[i + lane]);
    for (int lane = 0; lane < LANES; lane++) share->sum += lanes[lane];
    for (; i < share->count; i++) share->sum += share->terms[i];
    return NULL;
}

void sum_rows(const _Float16 *terms, size_t rows, size_t n, double *sums) {
    size_t parts = n < SHORTEST_SPLIT ? 1 : THREADS, each = n / parts;
    for (size_t row = 0; row < rows; row++) {
        Share shares[THREADS];
        pthread_t threads[THREADS];
        int started[THREADS];
        for (size_t p = 0; p < parts; p++) {
            shares[p] = (Share){terms + row * n + p * each, p + 1 < parts ? each : n - p * each, 0};
            started[p] = p > 0 && pthread_create(&threads[p], NULL, add_share, &shares[p]) == 0;
        }
        sums[row] = 0;
        for (size_t p = 0; p < parts; p++) {
            if (started[p]) pthread_join(threads[p], NULL);
            else add_share(&shares[p]);
            sums[row] += shares[p].sum;
        }
    }
}
