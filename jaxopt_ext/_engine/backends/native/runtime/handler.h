// The function that XLA calls: a step on any number of leaves. call.py lays out its operands.
#include "runs.h"
#include "threads.h"
#include "leaf.h"
#include "gradient.h"
#include "walk.h"

enum { COST_OF_SORTING_ID = 16 };

typedef struct {
  const real *floats;
  const u32 *integers;
  int64_t leaf_count;
  Leaf leaves[];
} Step;

static void *take(void ***buffers) { return ((XLA_FFI_Buffer *)*(*buffers)++)->data; }

static void read_operands(Step *step, const XLA_FFI_CallFrame *frame, const Geometry *geometries) {
  void **operands = frame->args.args, **results = frame->rets.rets;
  step->floats = take(&operands);
  step->integers = take(&operands);
  const u32 *salts = take(&operands), *first_rows = take(&operands);
  for (int64_t i = 0; i < step->leaf_count; i++) {
    Leaf *leaf = &step->leaves[i];
    *leaf = (Leaf){.is = geometries[i], .salt = salts[i], .first_row = first_rows[i]};
    leaf->grad = take(&operands);
    if (leaf->is.kind != DENSE) {
      leaf->id_count = ((XLA_FFI_Buffer *)*operands)->dims[0];
      leaf->ids = take(&operands);
    }
    for (int k = 0; k < ARRAYS; k++) {  // One that is both read and written is aliased.
      if (ARRAY[k].read) leaf->arrays[k] = take(&operands);
      if (ARRAY[k].written) leaf->arrays[k] = take(&results);
    }
    if (RETURNS_UPDATE && leaf->is.kind == LISTED_ROWS) leaf->merged_ids = take(&results);
  }
}

static void sort_leaf(void *context, int64_t index) {
  Leaf *leaf = &((Step *)context)->leaves[index];
  if (leaf->is.kind != DENSE) list_rows(leaf);
}

static void update_some_leaf(void *context, int64_t chunk) {
  const Step *step = context;
  int64_t low = 0, high = step->leaf_count - 1;
  while (low < high) {  // The last leaf that starts at or before the chunk.
    int64_t middle = (low + high + 1) / 2;
    if (step->leaves[middle].first_chunk <= chunk) low = middle;
    else high = middle - 1;
  }
  const Leaf *leaf = &step->leaves[low];
  update_chunk(leaf, step->floats, step->integers, chunk - leaf->first_chunk);
}

// False, with nothing written, if memory runs out.
static bool run_step(Step *step, const XLA_FFI_CallFrame *frame) {
  size_t bytes = 0;
  for (int64_t i = 0; i < step->leaf_count; i++) bytes += bytes_for_runs(step->leaves[i].id_count);
  char *memory = malloc(bytes);
  if (!memory) return false;

  int64_t ids = 0, sorts = 0;
  char *unused = memory;
  for (Leaf *leaf = step->leaves; leaf < step->leaves + step->leaf_count; leaf++) {
    leaf->run_memory = unused;
    unused += bytes_for_runs(leaf->id_count);
    ids += leaf->id_count;
    sorts += leaf->id_count > 0;
  }
  int64_t sorters = least(sorts, ids * COST_OF_SORTING_ID / COST_OF_CHUNK);
  share(frame, sorters, step->leaf_count, sort_leaf, step);

  int64_t chunks = 0, cost = 0;
  for (Leaf *leaf = step->leaves; leaf < step->leaves + step->leaf_count; leaf++) {
    leaf->first_chunk = chunks;
    chunks += cut(leaf);
    cost += leaf->cost;
  }
  share(frame, cost / COST_OF_CHUNK, chunks, update_some_leaf, step);
  free(memory);
  return true;
}

// XLA's first call only asks which version of its API this was built for.
static bool gave_version(const XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata)
    return false;
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version.major_version = XLA_FFI_API_MAJOR;
  metadata->api_version.minor_version = XLA_FFI_API_MINOR;
  metadata->traits = 0;
  return true;
}

XLA_FFI_Error *handler(XLA_FFI_CallFrame *frame) {
  if (gave_version(frame)) return NULL;
  const XLA_FFI_Array *geometries = frame->attrs.attrs[0];
  const int64_t leaf_count = geometries->size * sizeof(int64_t) / sizeof(Geometry);
  Step *step = malloc(sizeof(Step) + leaf_count * sizeof(Leaf));
  bool done = false;
  if (step) {
    step->leaf_count = leaf_count;
    read_operands(step, frame, geometries->data);
    done = run_step(step, frame);
    free(step);
  }
  if (done) return NULL;
  return frame->api->XLA_FFI_Error_Create(&(XLA_FFI_Error_Create_Args){
      .struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE,
      .message = "jaxopt_ext ran out of memory while preparing a step.",
      .errc = XLA_FFI_Error_Code_RESOURCE_EXHAUSTED});
}
