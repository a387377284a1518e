// Helpers for a function that XLA calls through the C API of its FFI.
#include "xla/ffi/api/c_api.h"

// Returns the data of the next operand or result, and advances past it.
static void *take(void ***buffers) { return ((XLA_FFI_Buffer *)*(*buffers)++)->data; }

// Returns the call's only attribute, which is an array of int64.
static const XLA_FFI_Array *attribute(const XLA_FFI_CallFrame *frame) {
  return frame->attrs.attrs[0];
}

// XLA's first call only asks which version of its API this was built for.
// Returns whether this is that call, after answering it.
static bool gave_version(const XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata)
    return false;
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version.major_version = XLA_FFI_API_MAJOR;
  metadata->api_version.minor_version = XLA_FFI_API_MINOR;
  metadata->traits = 0;
  return true;
}

INLINE XLA_FFI_Error *out_of_memory(const XLA_FFI_CallFrame *frame) {
  return frame->api->XLA_FFI_Error_Create(&(XLA_FFI_Error_Create_Args){
      .struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE,
      .message = "jaxopt_ext ran out of memory while preparing a step.",
      .errc = XLA_FFI_Error_Code_RESOURCE_EXHAUSTED});
}
