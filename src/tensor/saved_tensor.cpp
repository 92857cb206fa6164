#include "rankdiff/tensor/saved_tensor.hpp"

#include <algorithm>
#include <array>

#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/pickle.hpp"
#include "tensor/state_dict.hpp"

namespace rankdiff {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;

enum class Role {
  storage,             // a storage class, whose element count is in units of `dtype`
  rebuild,             // (storage, offset, sizes, strides, requires_grad, hooks[, flags])
  rebuild_with_dtype,  // like rebuild, with a dtype before the flags
  rebuild_npu,         // like rebuild, with a format marker instead of the flags
  parameter,           // (tensor, ...)
  with_attributes,     // (rebuild function, class, its arguments, attributes)
  ignored,
};

struct Global {
  std::string_view module, name;
  Role role;
  DType dtype = DType::unknown;
};

constexpr auto allowed_globals = std::to_array<Global>({
    {"torch._utils", "_rebuild_tensor_v2", Role::rebuild},
    {"torch._utils", "_rebuild_tensor_v3", Role::rebuild_with_dtype},
    {"torch_npu.utils.storage", "_rebuild_npu_tensor", Role::rebuild_npu},
    {"torch._utils", "_rebuild_parameter", Role::parameter},
    {"torch._utils", "_rebuild_parameter_with_state", Role::parameter},
    {"torch._tensor", "_rebuild_from_type_v2", Role::with_attributes},
    {"torch", "Tensor", Role::ignored},
    {"collections", "OrderedDict", Role::ignored},
    // Enum members, such as an NPU tensor's format, are pickled as getattr calls. No call is ever executed.
    {"__builtin__", "getattr", Role::ignored},
    {"builtins", "getattr", Role::ignored},
    {"torch.storage", "UntypedStorage", Role::storage, DType::uint8},
    {"torch", "FloatStorage", Role::storage, DType::float32},
    {"torch", "DoubleStorage", Role::storage, DType::float64},
    {"torch", "HalfStorage", Role::storage, DType::float16},
    {"torch", "BFloat16Storage", Role::storage, DType::bfloat16},
    {"torch", "LongStorage", Role::storage, DType::int64},
    {"torch", "IntStorage", Role::storage, DType::int32},
    {"torch", "ShortStorage", Role::storage, DType::int16},
    {"torch", "CharStorage", Role::storage, DType::int8},
    {"torch", "ByteStorage", Role::storage, DType::uint8},
    {"torch", "BoolStorage", Role::storage, DType::boolean},
    {"torch", "ComplexFloatStorage", Role::storage, DType::complex64},
    {"torch", "ComplexDoubleStorage", Role::storage, DType::complex128},
});

const Global* find_global(std::string_view module, std::string_view name) {
  const auto* found = std::ranges::find_if(
      allowed_globals, [&](const Global& global) { return global.name == name && global.module == module; });
  return found == allowed_globals.end() ? nullptr : found;
}

bool is_global_allowed(std::string_view module, std::string_view name) {
  return find_global(module, name) != nullptr || (module == "torch" && parse_dtype(name) != DType::unknown) ||
         (module.starts_with("torch_npu") && name == "Format");
}

[[noreturn]] void throw_not_a_tensor_error() { fail("the saved object is not a dense tensor"); }

const Value& require_kind(const Value* value, Kind kind, size_t min_item_count = 0) {
  if (value->kind != kind || value->items.size() < min_item_count) throw_not_a_tensor_error();
  return *value;
}

const Global& require_global(const Value* value) {
  const Global* global = find_global(require_kind(value, Kind::global).module, value->text);
  if (global == nullptr) throw_not_a_tensor_error();
  return *global;
}

Extents read_integer_tuple(const Value* tuple) {
  Extents integers;
  for (const Value* item : require_kind(tuple, Kind::tuple).items)
    integers.push_back(require_kind(item, Kind::integer).integer);
  return integers;
}

// The persistent id is ("storage", class, key, device, element count).
void read_storage(const Value* persistent_id, SavedTensor& tensor) {
  const auto& id_items = require_kind(require_kind(persistent_id, Kind::persistent_id).items[0], Kind::tuple, 5).items;
  const Global& storage = require_global(id_items[1]);
  if (id_items[0]->text != "storage" || storage.role != Role::storage) throw_not_a_tensor_error();
  tensor.view.dtype = storage.dtype;
  tensor.storage_key = require_kind(id_items[2], Kind::text).text;
  const int64_t count = require_kind(id_items[4], Kind::integer).integer;
  validate_shape({count});
  tensor.storage_bytes = count * get_size_bytes(storage.dtype);
}

SavedTensor read_rebuild_call(Role role, const Value* argument_tuple) {
  if (role != Role::rebuild && role != Role::rebuild_with_dtype && role != Role::rebuild_npu)
    throw_not_a_tensor_error();
  const size_t required_count = role == Role::rebuild_with_dtype ? 7 : 6;
  const auto& arguments = require_kind(argument_tuple, Kind::tuple, required_count).items;
  SavedTensor tensor;
  read_storage(arguments[0], tensor);
  tensor.offset_elements = require_kind(arguments[1], Kind::integer).integer;
  tensor.view.shape = read_integer_tuple(arguments[2]);
  tensor.view.strides = read_integer_tuple(arguments[3]);
  if (role == Role::rebuild_with_dtype) tensor.view.dtype = parse_dtype(require_kind(arguments[6], Kind::global).text);
  if (tensor.view.dtype == DType::unknown) throw_not_a_tensor_error();
  if (role != Role::rebuild_npu && arguments.size() > required_count && !arguments[required_count]->entries.empty()) {
    fail("the tensor is a lazily conjugated or negated view; save it after resolve_conj() and resolve_neg()");
  }
  return tensor;
}

bool is_tensor_call(const Value& value) {
  const Global* function =
      value.kind == Kind::call ? find_global(value.items[0]->module, value.items[0]->text) : nullptr;
  return function != nullptr && function->role != Role::ignored && function->role != Role::storage;
}

}  // namespace

SavedTensor parse_saved_tensor(std::string_view pickle_bytes, std::string_view key) {
  const Pickle pickle(pickle_bytes, is_global_allowed);
  const Value* call =
      is_tensor_call(pickle.get_root()) ? &pickle.get_root() : &select_tensor(pickle.get_root(), key, is_tensor_call);
  if (require_global(call->items[0]).role == Role::parameter) {
    call = &require_kind(require_kind(call->items[1], Kind::tuple, 1).items[0], Kind::call);
  }
  const Role role = require_global(call->items[0]).role;
  if (role != Role::with_attributes) return read_rebuild_call(role, call->items[1]);
  const auto& wrapped = require_kind(call->items[1], Kind::tuple, 3).items;
  return read_rebuild_call(require_global(wrapped[0]).role, wrapped[2]);
}

}  // namespace rankdiff
