// Copies rows of any dtype out of a table, or into it. Padding reads zeros, and writes nothing.
#include "arithmetic.h"
#include "ffi.h"

typedef struct {
  int64_t ids, row_bytes, writes;
} Sizes;

XLA_FFI_Error *handler(XLA_FFI_CallFrame *frame) {
  const Sizes is = *(const Sizes *)attribute(frame)->data;
  void **operands = frame->args.args, **results = frame->rets.rets;
  char *table = take(&operands);
  const i32 *ids = take(&operands);
  char *rows = take(is.writes ? &operands : &results);
  for (int64_t i = 0; i < is.ids; i++, rows += is.row_bytes) {
    if (ids[i] < 0 && !is.writes) memset(rows, 0, is.row_bytes);
    if (ids[i] < 0) continue;
    char *stored = table + ids[i] * is.row_bytes;
    memcpy(is.writes ? stored : rows, is.writes ? rows : stored, is.row_bytes);
  }
  return NULL;
}
