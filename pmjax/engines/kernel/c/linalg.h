// ---- In-place linear algebra on `batch` contiguous row-major matrices. ----
// All lanes of the Scope call a function together, with a barrier before and after the call.

// Divides the iterations i = 0, ..., n - 1 among the lanes of the Scope.
#define SCOPE_STRIDED(i, n) for (int i = Scope::lane(); i < (n); i += Scope::size)

// Replaces each [n, n] matrix by its lower Cholesky factor, reading only the lower triangle.
// The factor is all NaN unless the matrix is positive definite.
template <class Scope, int batch, int n, class T> INLINE void factor_cholesky(T* matrices) {
  SERIAL(column, n) {
    SCOPE_STRIDED(i, batch * n) {
      T* const a = matrices + i / n * n * n;
      const int row = i % n;
      if (row < column) continue;
      T residual = a[row * n + column];
      SERIAL(j, column) residual -= a[row * n + j] * a[column * n + j];
      a[row * n + column] = row > column ? residual : residual > 0 ? sqrt(residual) : T(NAN);
    }
    Scope::sync();
    SCOPE_STRIDED(i, batch * n) {
      T* const a = matrices + i / n * n * n;
      const int row = i % n;
      if (row != column) a[row * n + column] = row > column ? a[row * n + column] / a[column * n + column] : T(0);
    }
    Scope::sync();
  }
  SCOPE_STRIDED(i, batch * n * n) {  // a NaN pivot has propagated to its matrix's last entry
    const int last = (i / (n * n) + 1) * n * n - 1;
    if (i != last && matrices[last] != matrices[last]) matrices[i] = T(NAN);
  }
}

// Replaces the [n, m] right-hand sides by the solutions, for lower triangular [n, n] matrices, by forward substitution.
template <class Scope, int batch, int n, int m, bool unit_diagonal, class T>
INLINE void solve_lower_triangular(const T* matrices, T* right_sides) {
  if constexpr (4 * batch * m >= Scope::size) {  // one lane per right-hand side
    SCOPE_STRIDED(i, batch * m) {
      const T* const a = matrices + i / m * n * n;
      T* const x = right_sides + i / m * n * m + i % m;
      SERIAL(row, n) {
        T residual = x[row * m];
        SERIAL(j, row) residual -= a[row * n + j] * x[j * m];
        x[row * m] = unit_diagonal ? residual : residual / a[row * n + row];
      }
    }
  } else {  // too few right-hand sides to occupy the lanes: one lane per entry
    NO_UNROLL SERIAL(solved_row, n) {
      if (!unit_diagonal) {
        SCOPE_STRIDED(i, batch * m) {
          const int batch_row = i / m * n + solved_row;
          right_sides[batch_row * m + i % m] /= matrices[batch_row * n + solved_row];
        }
        Scope::sync();
      }
      SCOPE_STRIDED(i, batch * n * m) {
        const int row = i / m % n;
        if (row > solved_row) {
          right_sides[i] -= matrices[i / m * n + solved_row] * right_sides[i - (row - solved_row) * m];
        }
      }
      Scope::sync();
    }
  }
}

// Replaces each [m, n] matrix by its LU factors, with partial pivoting. As in LAPACK's getrf, a zero pivot is skipped.
template <class Scope, int batch, int m, int n, class T> INLINE void factor_lu(T* a, i32* pivots, i32* permutation) {
  const int step_count = m < n ? m : n;
  for (int matrix = 0; matrix < batch; matrix++, a += m * n, pivots += step_count, permutation += m) {
    SCOPE_STRIDED(row, m) permutation[row] = row;
    NO_UNROLL SERIAL(k, step_count) {
      int pivot_row = k;
      T pivot = a[k * n + k];
      for (int row = k + 1; row < m; row++) {
        if (fabs(a[row * n + k]) > fabs(pivot)) {
          pivot = a[row * n + k];
          pivot_row = row;
        }
      }
      Scope::sync();
      SCOPE_STRIDED(j, n) {
        const T swapped = a[k * n + j];
        a[k * n + j] = a[pivot_row * n + j];
        a[pivot_row * n + j] = swapped;
      }
      SCOPE_STRIDED(first_lane, 1) {
        const int swapped = permutation[k];
        permutation[k] = permutation[pivot_row];
        permutation[pivot_row] = swapped;
        pivots[k] = pivot_row;
      }
      Scope::sync();
      SCOPE_STRIDED(offset, m - k - 1) {
        T* const row = a + (k + 1 + offset) * n;
        const T multiplier = pivot == 0 ? row[k] : row[k] / pivot;
        row[k] = multiplier;
        for (int j = k + 1; j < n; j++) row[j] -= multiplier * a[k * n + j];
      }
      Scope::sync();
    }
  }
}
