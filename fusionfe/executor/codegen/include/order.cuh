// Whether reductions keep to the order of schedule/fixed_order.py: elements one by one, then states in pairs.
#pragma once

#ifdef BATCH_INVARIANT
constexpr bool FIXED_ORDER = true;
#else
constexpr bool FIXED_ORDER = false;
#endif
