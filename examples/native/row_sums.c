// Sums the rows of a float16 matrix in eight lanes, as a SIMD kernel does.
//
//     row_sums X.BIN SUMS.BIN    writes raw float16 values
//     row_sums X.BIN             prints them
//
// The lanes are float16, which is the bug. Compile with -DLANE=float for the fix.
// _Float16 needs GCC 12 or Clang 15 on x86-64.

#include <stdio.h>

#ifndef LANE
#define LANE _Float16
#endif

enum { ROWS = 64, COLUMNS = 1024, LANES = 8 };

static _Float16 row_sum(const _Float16 *row) {
    LANE lanes[LANES] = {0};
    for (int i = 0; i < COLUMNS; i++) lanes[i % LANES] += row[i];
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
    return (_Float16)total;
}

int main(int argc, char **argv) {
    static _Float16 x[ROWS][COLUMNS], sums[ROWS];
    FILE *in = argc > 1 ? fopen(argv[1], "rb") : NULL;
    if (!in || fread(x, sizeof x, 1, in) != 1) {
        fprintf(stderr, "usage: row_sums X.BIN [SUMS.BIN], with %d x %d float16 values\n", ROWS, COLUMNS);
        return 2;
    }
    fclose(in);
    for (int row = 0; row < ROWS; row++) sums[row] = row_sum(x[row]);

    if (argc == 2) {
        for (int row = 0; row < ROWS; row++) printf("sums[%d] = %.9g\n", row, (double)sums[row]);
        return 0;
    }
    FILE *out = fopen(argv[2], "wb");
    if (!out || fwrite(sums, sizeof sums, 1, out) != 1 || fclose(out)) {
        perror(argv[2]);
        return 2;
    }
    return 0;
}
