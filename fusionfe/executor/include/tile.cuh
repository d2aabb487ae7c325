// A transposing tile in shared memory: written in runs of DOWN elements of a column, read in packs of a row.
#pragma once
#include "pack.cuh"

template <class T, int ACROSS, int N, int DOWN> struct Tile {
  Pack<T, N>* packs;

  // Threads that write neighbouring runs of one column land in different banks.
  DEV Pack<T, N>& at(int row, int pack) const { return packs[row * ACROSS + (pack ^ row / DOWN % ACROSS)]; }

  DEV void put(int first_row, int column, Pack<T, DOWN> run) const {
    struct Elements { Bits<sizeof(T)> e[DOWN]; };
    const auto elements = bit_cast<Elements>(run);
    UNROLL for (int k = 0; k < DOWN; k++)
      ((Bits<sizeof(T)>*)&at(first_row + k, column / N))[column % N] = elements.e[k];
  }
};
