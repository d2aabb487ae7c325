// Included after a kernel's text, with KERNEL defined as its name: what the emulator calls.
#include "primitives.cuh"

namespace emulator {

// As in `Kernel.parameters`, and C for a pointer to const.
template <class T> constexpr char code = sizeof(T) == 4 ? 'i' : sizeof(T) == 8 ? 'q' : '?';
template <class T> constexpr char code<T*> = 'P';
template <class T> constexpr char code<const T*> = 'C';
template <> constexpr char code<TensorMap> = 'T';
template <> constexpr char code<float> = 'f';
template <> constexpr char code<double> = 'd';

template <class Function> struct Call;
template <class... Parameters> struct Call<void(Parameters...)> {
  static constexpr char signature[] = {code<Parameters>..., 0};
  // A constructor, because braces evaluate their arguments in order.
  Call(Parameters... values) { KERNEL(values...); }
  static void with(void** arguments) { Call{*static_cast<Parameters*>(*arguments++)...}; }
};

}  // namespace emulator

#pragma GCC visibility push(default)
extern "C" const char* emulator_signature() { return emulator::Call<decltype(KERNEL)>::signature; }
extern "C" void emulator_entry(Machine* machine, void** arguments) {
  emulator::machine = machine;
  emulator::Call<decltype(KERNEL)>::with(arguments);
}
#pragma GCC visibility pop
