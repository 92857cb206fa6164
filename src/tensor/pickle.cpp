#include "rankdiff/tensor/pickle.hpp"

#include <map>
#include <utility>

#include "tensor/byte_reader.hpp"

namespace rankdiff {
namespace {

using Kind = Pickle::Value::Kind;

// A tensor takes about 150 bytes. Every opcode creates at most one value, so this limit bounds both time and memory.
constexpr size_t max_pickle_bytes = size_t{4} << 20;

// Named as in Python's pickletools.
enum class Opcode : uint8_t {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  proto = 0x80,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8a,
  short_binunicode = 0x8c,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
};

[[noreturn]] void throw_corrupt_pickle_error() { fail("the pickle is corrupt"); }

}  // namespace

class Pickle::Interpreter {
 public:
  Interpreter(std::string_view bytes, AllowList is_allowed, std::deque<Value>& values)
      : reader_(bytes, "the pickle"), is_allowed_(is_allowed), values_(values) {}

  const Value* run_opcodes() {
    for (Opcode opcode = read_opcode(); opcode != Opcode::stop; opcode = read_opcode()) execute_opcode(opcode);
    return get_top();
  }

 private:
  Opcode read_opcode() { return static_cast<Opcode>(reader_.read_little_endian(1)); }

  void execute_opcode(Opcode opcode) {
    // clang-format off
    switch (opcode) {
      case Opcode::proto: reader_.read_bytes(1); break;
      case Opcode::frame: reader_.read_bytes(8); break;
      case Opcode::mark: marks_.push_back(stack_.size()); break;

      case Opcode::none: push_value({}); break;
      case Opcode::binfloat: reader_.read_bytes(8); push_value({}); break;
      case Opcode::newfalse: push_integer(0); break;
      case Opcode::newtrue: push_integer(1); break;
      case Opcode::binint1: push_integer(reader_.read_little_endian(1)); break;
      case Opcode::binint2: push_integer(reader_.read_little_endian(2)); break;
      case Opcode::binint: push_signed(4); break;
      case Opcode::long1: push_signed(reader_.read_little_endian(1)); break;
      case Opcode::short_binunicode: push_text(reader_.read_little_endian(1)); break;
      case Opcode::binunicode: push_text(reader_.read_little_endian(4)); break;

      case Opcode::empty_tuple: pack_values(Kind::tuple, 0); break;
      case Opcode::tuple1: pack_values(Kind::tuple, 1); break;
      case Opcode::tuple2: pack_values(Kind::tuple, 2); break;
      case Opcode::tuple3: pack_values(Kind::tuple, 3); break;
      case Opcode::tuple: pack_values(Kind::tuple, count_since_mark()); break;
      case Opcode::binpersid: pack_values(Kind::persistent_id, 1); break;
      case Opcode::reduce: pack_values(Kind::call, 2); break;

      case Opcode::empty_list: case Opcode::empty_dict: pack_values(Kind::collection, 0); break;
      case Opcode::append: extend_container(&Value::items, 1); break;
      case Opcode::appends: extend_container(&Value::items, count_since_mark()); break;
      case Opcode::setitem: extend_container(&Value::entries, 2); break;
      case Opcode::setitems: extend_container(&Value::entries, count_since_mark()); break;
      case Opcode::build: pop_values(1); break;  // attributes, such as a state dict's versions

      case Opcode::global: push_global_from_lines(); break;
      case Opcode::stack_global: push_global_from_stack(); break;

      case Opcode::memoize: store_memo(memo_.size()); break;
      case Opcode::binput: store_memo(reader_.read_little_endian(1)); break;
      case Opcode::long_binput: store_memo(reader_.read_little_endian(4)); break;
      case Opcode::binget: load_memo(reader_.read_little_endian(1)); break;
      case Opcode::long_binget: load_memo(reader_.read_little_endian(4)); break;

      default:
        fail("the pickle uses the unsupported opcode {:#04x}; save only tensors, with torch.save's default protocol",
             std::to_underlying(opcode));
    }
    // clang-format on
  }

  Value* get_top() const {
    if (stack_.empty()) throw_corrupt_pickle_error();
    return stack_.back();
  }

  std::vector<const Value*> pop_values(size_t count) {
    if (count > stack_.size()) throw_corrupt_pickle_error();
    std::vector<const Value*> popped(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  size_t count_since_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) throw_corrupt_pickle_error();
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void push_value(Value value) { stack_.push_back(&values_.emplace_back(std::move(value))); }
  void push_integer(int64_t number) { push_value({.kind = Kind::integer, .integer = number}); }
  void push_text(size_t length) { push_value({.kind = Kind::text, .text = reader_.read_bytes(length)}); }
  void pack_values(Kind kind, size_t count) { push_value({.kind = kind, .items = pop_values(count)}); }

  void push_signed(size_t byte_count) {
    if (byte_count > 8) fail("the pickle holds an integer of more than 64 bits");
    const size_t unused_bits = (64 - 8 * byte_count) % 64;
    push_integer(static_cast<int64_t>(reader_.read_little_endian(byte_count) << unused_bits) >> unused_bits);
  }

  void extend_container(std::vector<const Value*> Value::* member, size_t count) {
    const std::vector<const Value*> added = pop_values(count);
    if (get_top()->kind != Kind::collection && (get_top()->kind != Kind::call || member != &Value::entries))
      throw_corrupt_pickle_error();
    (get_top()->*member).append_range(added);
  }

  void push_global(std::string_view module, std::string_view name) {
    if (!is_allowed_(module, name)) {
      fail(
          "the pickle refers to {}.{}, which is not part of a dense tensor; load the file and save only its dense "
          "tensors",
          module.substr(0, 80), name.substr(0, 80));
    }
    push_value({.kind = Kind::global, .module = module, .text = name});
  }

  void push_global_from_lines() {
    const std::string_view module = reader_.read_until('\n');
    push_global(module, reader_.read_until('\n'));
  }

  void push_global_from_stack() {
    const std::vector<const Value*> names = pop_values(2);
    push_global(names[0]->text, names[1]->text);
  }

  void store_memo(size_t key) { memo_[key] = get_top(); }

  void load_memo(size_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) throw_corrupt_pickle_error();
    stack_.push_back(found->second);
  }

  ByteReader reader_;
  AllowList is_allowed_;
  std::deque<Value>& values_;
  std::vector<Value*> stack_;
  std::vector<size_t> marks_;
  std::map<size_t, Value*> memo_;
};

Pickle::Pickle(std::string_view bytes, AllowList is_allowed) {
  if (bytes.size() > max_pickle_bytes) {
    fail("the pickle is longer than the limit of {} MiB", max_pickle_bytes >> 20);
  }
  root_ = Interpreter(bytes, is_allowed, values_).run_opcodes();
}

}  // namespace rankdiff
