// Stands in for libcuda, under the real cuda-bindings. It has two devices, keeps the driver's rules about
// contexts and opt-ins, and describes each launch instead of running it.
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, INVALID_HANDLE = 400,
       CAPTURE_UNSUPPORTED = 900, INVALID_CLUSTER_SIZE = 912 };

struct Function { intptr_t context; int shared_limit = 48 << 10, large_clusters = 0; };
struct Attribute { int id; alignas(8) unsigned value[16]; };
struct Stream { unsigned *to, value; size_t count; };  // With the fill that it has yet to do.
struct Config { unsigned grid[3], block[3], shared; void* stream; Attribute* attributes; unsigned count; };

thread_local std::vector<intptr_t> contexts{0};  // A context is its device's index plus one.
thread_local int capture_mode;
thread_local char launched[256];
int green_sms, modules, cooperative = 1, arch = 90, memory_is_full;
uint64_t capture;

extern "C" {

const char* mock_launched() { return launched; }
int mock_modules() { return modules; }
void mock_cooperative(int is_supported) { cooperative = is_supported; }
void mock_arch(int number) { arch = number; }
void mock_memory_is_full(int is_full) { memory_is_full = is_full; }
void mock_green(int sms) { green_sms = sms; }
void mock_capture(int id) { capture = id; }
int mock_context() { return contexts.size() == 1 ? contexts.back() : -1; }

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, strcmp(name, "cuGetProcAddress") ? name : "cuGetProcAddress_v2");
  if (status) *status = !*function;
  return OK;
}

int cuInit(unsigned) { return OK; }
int cuDeviceGet(int* device, int index) { return *device = index, OK; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "h100"), OK; }
int cuDeviceGetAttribute(int* value, int which, int) {
  const int h100[][2] = {{16, 132}, {36, 2619000}, {37, 5120}, {38, 50 << 20}, {39, 2048}, {75, arch / 10},
                         {76, arch % 10}, {81, 228 << 10}, {82, 65536}, {95, cooperative}, {97, 227 << 10}, {106, 32}};
  for (auto& pair : h100)
    if (pair[0] == which) return *value = pair[1], OK;
  return INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, OK; }
int cuCtxGetCurrent(intptr_t* context) { return *context = contexts.back(), OK; }
int cuCtxSetCurrent(intptr_t context) { return contexts.back() = context, OK; }
int cuCtxPushCurrent(intptr_t context) { return contexts.push_back(context), OK; }
int cuCtxPopCurrent(intptr_t* context) { return *context = contexts.back(), contexts.pop_back(), OK; }
int cuCtxSynchronize() { return contexts.back() ? OK : INVALID_CONTEXT; }
int cuCtxSynchronize_v2(intptr_t) { return cuCtxSynchronize(); }
int cuStreamGetGreenCtx(void*, intptr_t* green) { return *green = green_sms, OK; }
int cuGreenCtxGetDevResource(intptr_t green, unsigned* resource, int) { return resource[24] = green, OK; }

int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), OK; }
int cuMemHostAlloc(void** p, size_t bytes, unsigned) {
  if (!contexts.back() || capture_mode != 2) return INVALID_CONTEXT;
  return *p = memset(malloc(bytes), 0xff, bytes), OK;
}

// Device memory is the host's. Another thread may always be capturing, so only a relaxed one may allocate or wait.
int cuMemAlloc(void** p, size_t bytes) {
  if (!contexts.back()) return INVALID_CONTEXT;
  if (capture_mode != 2) return CAPTURE_UNSUPPORTED;
  return memory_is_full ? OUT_OF_MEMORY : (*p = memset(malloc(bytes), 0xff, bytes), OK);
}
int cuStreamCreate(Stream** s, unsigned flags) { return flags == 1 ? (*s = new Stream{}, OK) : CAPTURE_UNSUPPORTED; }
int cuMemsetD32Async(unsigned* to, unsigned value, size_t count, Stream* s) { return *s = {to, value, count}, OK; }
int cuStreamSynchronize(Stream* s) {
  return capture_mode == 2 ? (std::fill_n(s->to, s->count, s->value), OK) : CAPTURE_UNSUPPORTED;
}
int cuStreamDestroy(Stream* s) { return delete s, OK; }
int cuStreamGetCaptureInfo(void*, int* status, uint64_t* id) { return *status = capture != 0, *id = capture, OK; }

int cuModuleLoadData(Function** module, const char* image) {
  if (!contexts.back()) return INVALID_CONTEXT;
  if (memcmp(image + 1, "ELF", 3)) return INVALID_VALUE;
  return modules++, *module = new Function{contexts.back()}, OK;
}
int cuModuleUnload(Function* module) { return modules--, module->context = -1, OK; }
int cuModuleGetFunction(Function** f, Function* module, const char* name) {
  return *f = module, strcmp(name, "example") ? INVALID_VALUE : OK;
}
int cuFuncGetAttribute(int* value, int which, Function*) { return *value = which == 4 ? 40 : which == 3 ? 8 : -1, OK; }
int cuFuncSetAttribute(Function* f, int which, int value) {
  if (which == 8 && value <= 227 << 10) return f->shared_limit = value, OK;
  if (which == 14) return f->large_clusters = value, OK;
  return INVALID_VALUE;
}

static unsigned setting(const Config* c, int id, unsigned absent) {
  for (unsigned i = 0; i < c->count; i++)
    if (c->attributes[i].id == id) return c->attributes[i].value[0];
  return absent;
}

static int refusal(const Function* f, const Config* c) {
  if (f->context != contexts.back()) return contexts.back() ? INVALID_HANDLE : INVALID_CONTEXT;
  if (int(c->shared) > f->shared_limit) return INVALID_VALUE;
  if (c->grid[1] * c->grid[2] * c->block[1] * c->block[2] != 1) return INVALID_VALUE;
  const unsigned cluster = setting(c, 4, 1);
  return cluster > (f->large_clusters ? 16 : 8) || c->grid[0] % cluster ? INVALID_CLUSTER_SIZE : OK;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function* f, int threads, size_t shared) {
  const Config c = {{1, 1, 1}, {unsigned(threads), 1, 1}, unsigned(shared)};
  return *blocks = 2048 / threads, refusal(f, &c);
}
int cuOccupancyMaxActiveClusters(int* clusters, Function* f, const Config* c) { return *clusters = 7, refusal(f, c); }

// The map's first word gets the address, and its description goes where a launch's does.
int cuTensorMapEncodeTiled(uint64_t* map, int type, unsigned rank, void* address, const uint64_t* sizes,
                           const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                           int swizzle, int, int fill) {
  if (!contexts.back()) return INVALID_CONTEXT;
  if (rank != 3 || (uint64_t(address) | strides[0] | strides[1]) % 16 || interleave || fill) return INVALID_VALUE;
  if (steps[0] * steps[1] * steps[2] != 1) return INVALID_VALUE;
  snprintf(launched, sizeof launched, "type %d sizes %zux%zux%zu strides %zu %zu box %ux%ux%u swizzle %d", type,
           sizes[0], sizes[1], sizes[2], strides[0], strides[1], box[0], box[1], box[2], swizzle);
  return *map = uint64_t(address), OK;
}

// Every kernel's parameters are (int, pointer or tensor map, float, double).
int cuLaunchKernelEx(const Config* c, Function* f, void** a, void**) {
  if (int status = refusal(f, c)) return status;
  snprintf(launched, sizeof launched, "%ux%u shared %u cluster %u cooperative %u stream %zu: %d %zu %g %g",
           c->grid[0], c->block[0], c->shared, setting(c, 4, 1), setting(c, 2, 0), size_t(c->stream),
           *(int*)a[0], *(size_t*)a[1], *(float*)a[2], *(double*)a[3]);
  return OK;
}
int cuLaunchKernel(Function* f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void* stream, void** arguments, void** extra) {
  const Config c = {{gx, gy, gz}, {bx, by, bz}, shared, stream};
  return cuLaunchKernelEx(&c, f, arguments, extra);
}
}
