// Lets a CPU kernel work on a card's tensors. It needs them to say that they are on the CPU, and often in float32.

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "paddle/phi/backends/context_pool.h"
#include "plugin.h"

namespace stand_in {
namespace {

using phi::DataType;
using phi::DenseTensor;
using Memory = std::shared_ptr<phi::Allocation>;

// The bytes of `owner`, said to be in another place.
struct Alias : phi::Allocation {
  Alias(const Memory& owner, phi::Place place) : Allocation(owner->ptr(), owner->size(), place), owner(owner) {}
  const Memory owner;
};

// Memory that a CPU kernel has allocated for its result, and that now counts as the card's.
struct Adopted : Alias {
  Adopted(const Memory& owner, phi::Place card) : Alias(owner, card) { CountUse(size()); }
  ~Adopted() override { CountUse(-static_cast<int64_t>(size())); }
};

// While this lives, all memory that a CPU kernel allocates is poisoned, as the card's own is.
class PoisoningAllocator : public phi::Allocator {
 public:
  PoisoningAllocator() { context_->SetAllocator(this); }
  ~PoisoningAllocator() override { context_->SetAllocator(plain_); }

  AllocationPtr Allocate(size_t bytes) override {
    AllocationPtr memory = plain_->Allocate(bytes);
    Poison(memory->ptr(), memory->size());
    return memory;
  }

 private:
  phi::DeviceContext* const context_ = phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
  phi::Allocator* const plain_ = const_cast<phi::Allocator*>(&context_->GetAllocator());
};

void ReplaceMemory(DenseTensor* tensor, Memory memory) {
  tensor->MoveMemoryHolder();  // `ResetHolder` checks sizes otherwise, and an output's memory may be too small
  tensor->ResetHolder(memory);
}

// While this lives, the tensors are on the CPU. Afterwards, memory that the kernel allocated is the card's.
class MovedToHost {
 public:
  MovedToHost(const std::set<DenseTensor*>& tensors, phi::Place card) : tensors_(tensors), card_(card) {
    std::map<Memory, Memory> on_host;  // tensors that share memory go on sharing it
    for (DenseTensor* tensor : tensors_) {
      const Memory memory = tensor->Holder();
      if (!memory) continue;
      Memory& alias = on_host[memory];
      if (!alias) alias = std::make_shared<Alias>(memory, phi::CPUPlace());
      back_[alias] = memory;
      ReplaceMemory(tensor, alias);
    }
  }

  ~MovedToHost() {
    for (DenseTensor* tensor : tensors_) {
      const Memory memory = tensor->Holder();
      if (!memory) continue;
      Memory& restored = back_[memory];
      if (!restored) restored = std::make_shared<Adopted>(memory, card_);
      ReplaceMemory(tensor, restored);
    }
  }

 private:
  const std::set<DenseTensor*> tensors_;
  const phi::Place card_;
  std::map<Memory, Memory> back_;
};

bool Is16Bit(const DenseTensor& tensor) {
  return tensor.dtype() == DataType::BFLOAT16 || tensor.dtype() == DataType::FLOAT16;
}

// False for a new output, and for an input of which the kernel needs only the shape.
bool HasValues(const DenseTensor& tensor) {
  const Memory& memory = tensor.Holder();
  return memory && memory->ptr() && tensor.numel() >= 0 &&
         memory->size() >= tensor.meta().offset + tensor.numel() * phi::SizeOf(tensor.dtype());
}

template <typename Function>
void WithFloatType(DataType type, Function function) {
  if (type == DataType::BFLOAT16) return function(phi::dtype::bfloat16{});
  if (type == DataType::FLOAT16) return function(phi::dtype::float16{});
  function(float{});
}

// Keeps the target's dtype, and its memory if that is large enough.
void CopyValues(const DenseTensor& source, DenseTensor* target) {
  if (!source.Holder() || (source.numel() > 0 && !HasValues(source))) return;
  target->Resize(source.dims());
  void* memory = phi::DeviceContextPool::Instance().Get(phi::CPUPlace())->Alloc(target, target->dtype());
  if (source.numel() == 0) return;
  WithFloatType(source.dtype(), [&](auto from) {
    WithFloatType(target->dtype(), [&](auto to) {
      const auto* values = static_cast<const decltype(from)*>(source.data());
      for (int64_t i = 0; i < source.numel(); ++i)
        static_cast<decltype(to)*>(memory)[i] = decltype(to)(static_cast<float>(values[i]));
    });
  });
}

// While this lives, the 16-bit tensors are float32 copies. Afterwards the outputs have their new values, rounded.
class Widened {
 public:
  explicit Widened(const HostCall& call) : outputs_(call.outputs.begin(), call.outputs.end()) {
    if (call.float32_kernel) std::for_each(call.inputs.begin(), call.inputs.end(), [&](auto* each) { Widen(each); });
    if (call.widen_outputs) std::for_each(outputs_.begin(), outputs_.end(), [&](auto* each) { Widen(each); });
  }

  ~Widened() {
    for (auto& [tensor, original] : originals_) {
      if (outputs_.count(tensor)) CopyValues(*tensor, &original);
      *tensor = original;
    }
  }

 private:
  void Widen(DenseTensor* tensor) {
    if (!Is16Bit(*tensor)) return;
    const DenseTensor& original = originals_[tensor] = *tensor;
    *tensor = DenseTensor(Memory(), phi::DenseTensorMeta(DataType::FLOAT32, original.dims()));
    CopyValues(original, tensor);
  }

  const std::set<DenseTensor*> outputs_;
  std::map<DenseTensor*, DenseTensor> originals_;
};

// A card's AdamW updates the float32 master weight, and rounds it into the parameter. The CPU's ignores the master
// weight. So the parameter's float32 copy is replaced by it, both as the first input and as the first output.
void UpdateMasterWeight(const HostCall& call) {
  const DenseTensor &parameter = *call.inputs.front(), &master = *call.outputs.back();
  constexpr size_t kOutputsWithoutMaster = 5;  // the parameter, two moments and two powers of beta
  if (call.outputs.size() <= kOutputsWithoutMaster || !HasValues(master) || master.numel() != parameter.numel()) return;
  call.inputs.front()->ShareDataWith(master);
  call.outputs.front()->ShareDataWith(master);
}

}  // namespace

void RunOnHost(const HostCall& call, const std::function<void()>& run) {
  std::set<DenseTensor*> tensors(call.inputs.begin(), call.inputs.end());
  tensors.insert(call.outputs.begin(), call.outputs.end());
  const PoisoningAllocator allocator;
  const MovedToHost moved(tensors, call.card);
  const Widened widened(call);
  if (call.kernel == "adamw" && call.widen_outputs) UpdateMasterWeight(call);
  run();
}

void Spoil(DenseTensor* tensor) {
  WithFloatType(tensor->dtype(), [&](auto example) {
    auto* values = static_cast<decltype(example)*>(tensor->data());
    for (int64_t i = 0; i < tensor->numel(); ++i) values[i] = decltype(example)(2 * static_cast<float>(values[i]) + 3);
  });
}

}  // namespace stand_in
