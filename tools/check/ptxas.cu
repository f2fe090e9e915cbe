// One CUTLASS GEMM, for check_ptxas.py, which defines the tile and the schedules.
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/device_kernel.h>

using Half = cutlass::half_t;
using Row = cutlass::layout::RowMajor;
using Column = cutlass::layout::ColumnMajor;
using Tile = cute::Shape<cute::Int<TILE_M>, cute::Int<TILE_N>, cute::Int<TILE_K>>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, Half, Row, 8, Half, Row, 8,
    cutlass::epilogue::EPILOGUE_SCHEDULE>::CollectiveOp;
constexpr int epilogue_bytes = sizeof(Epilogue::SharedStorage);

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Half, Row, 8, Half, Column, 8, float, Tile,
    Cluster, cutlass::gemm::collective::StageCountAutoCarveout<epilogue_bytes>,
    cutlass::gemm::KERNEL_SCHEDULE>::CollectiveOp;

using Gemm =
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

// ptxas prints every kernel's mangled name, so this one carries CUTLASS's constants out.
template <int...>
__global__ void constants() {}

void* kernels[] = {
    (void*)cutlass::device_kernel<Gemm>,
    (void*)constants<Gemm::LoadRegisterRequirement, Gemm::MmaRegisterRequirement,
                     Mainloop::DispatchPolicy::Stages, epilogue_bytes>,
};
