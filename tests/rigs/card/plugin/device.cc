// The plug-in's entry point: cards whose memory is the host's, and whose work is done when its call returns.

#include <cstdlib>
#include <cstring>
#include <sstream>

#include "plugin.h"

namespace stand_in {

const std::vector<int>& VisibleCards() {
  static const std::vector<int> cards = [] {
    const char* listed = std::getenv("XPU_VISIBLE_DEVICES");
    if (!listed) listed = std::getenv("CUDA_VISIBLE_DEVICES");
    if (!listed || std::string(listed) == "all") listed = "0,1,2,3,4,5,6,7";
    std::vector<int> numbers;
    std::istringstream words(listed);
    for (std::string word; std::getline(words, word, ',');) numbers.push_back(std::atoi(word.c_str()));
    return numbers;
  }();
  return cards;
}

namespace {

constexpr size_t kAlignmentBytes = 64;
constexpr size_t kReportedMemoryBytes = size_t{4} << 30;
int selected_device = 0;

template <typename... Arguments>
C_Status Succeed(Arguments...) {
  return C_SUCCESS;
}

// Streams and events have no state, but Paddle takes a null one for a missing one.
template <typename Handle>
C_Status CreateHandle(C_Device, Handle* handle) {
  static char placeholder;
  *handle = reinterpret_cast<Handle>(&placeholder);
  return C_SUCCESS;
}

C_Status CountDevices(size_t* count) {
  *count = VisibleCards().size();
  return C_SUCCESS;
}

C_Status ListDevices(size_t* ids) {
  for (size_t id = 0; id < VisibleCards().size(); ++id) ids[id] = id;
  return C_SUCCESS;
}

C_Status SelectDevice(C_Device device) {
  selected_device = device->id;
  return C_SUCCESS;
}

C_Status GetSelectedDevice(C_Device device) {
  device->id = selected_device;
  return C_SUCCESS;
}

C_Status AllocateMemory(C_Device, void** memory, size_t bytes) {
  *memory = std::aligned_alloc(kAlignmentBytes, (bytes / kAlignmentBytes + 1) * kAlignmentBytes);
  return *memory ? C_SUCCESS : C_FAILED;
}

C_Status FreeMemory(C_Device, void* memory, size_t) {
  std::free(memory);
  return C_SUCCESS;
}

C_Status CopyMemory(C_Device, void* target, const void* source, size_t bytes) {
  std::memmove(target, source, bytes);
  return C_SUCCESS;
}

C_Status FillMemory(C_Device, void* target, unsigned char value, size_t bytes) {
  std::memset(target, value, bytes);
  return C_SUCCESS;
}

C_Status ReportMemory(C_Device, size_t* total_bytes, size_t* free_bytes) {
  *total_bytes = *free_bytes = kReportedMemoryBytes;
  return C_SUCCESS;
}

C_Status ReportSmallestChunk(C_Device, size_t* bytes) {
  *bytes = kAlignmentBytes;
  return C_SUCCESS;
}

C_Status ReportSupported(C_Device, bool* supported) {
  *supported = true;
  return C_SUCCESS;
}

void AddDevice(C_DeviceInterface* device) {
  device->get_device_count = CountDevices;
  device->get_device_list = ListDevices;
  device->set_device = SelectDevice;
  device->get_device = GetSelectedDevice;
  device->synchronize_device = Succeed;
  device->is_bfloat16_supported = ReportSupported;
  device->is_float16_supported = ReportSupported;

  device->create_stream = CreateHandle;
  device->destroy_stream = Succeed;
  device->query_stream = Succeed;
  device->synchronize_stream = Succeed;
  device->stream_wait_event = Succeed;
  device->create_event = CreateHandle;
  device->destroy_event = Succeed;
  device->record_event = Succeed;
  device->query_event = Succeed;
  device->synchronize_event = Succeed;

  device->device_memory_allocate = AllocateMemory;
  device->device_memory_deallocate = FreeMemory;
  device->host_memory_allocate = AllocateMemory;
  device->host_memory_deallocate = FreeMemory;
  device->memory_copy_h2d = CopyMemory;
  device->memory_copy_d2h = CopyMemory;
  device->memory_copy_d2d = CopyMemory;
  device->device_memory_set = FillMemory;
  device->device_memory_stats = ReportMemory;
  device->device_min_chunk_size = ReportSmallestChunk;
}

}  // namespace
}  // namespace stand_in

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  // Paddle gives no buffers for these two names, so they must point at ours.
  params->device_type = const_cast<char*>(stand_in::kDeviceType);
  params->sub_device_type = const_cast<char*>("stand-in");
  stand_in::AddDevice(params->interface);
  stand_in::AddCollectives(params->interface);
  stand_in::RegisterKernels();
}
