// Goes in front of Triton's C launcher, and answers its calls to the CUDA driver.
// No libcuda is loaded, so the process may have another stand-in for it.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <cuda.h>
#include <dlfcn.h>

// A kernel's handle is a callback into driver.py.
typedef void (*ptxsim_kernel)(unsigned x, unsigned y, unsigned z, unsigned threads,
                              unsigned shared_bytes, void **arguments);

static CUresult ptxsim_launch(const CUlaunchConfig *launch, CUfunction kernel, void **arguments,
                              void **extra) {
  ((ptxsim_kernel)kernel)(launch->gridDimX, launch->gridDimY, launch->gridDimZ, launch->blockDimX,
                          launch->sharedMemBytes, arguments);
  return CUDA_SUCCESS;
}

#define dlopen(name, flags) dlopen(NULL, flags)
#define dlsym(library, name) (strcmp(name, "cuLaunchKernelEx") ? NULL : (void *)ptxsim_launch)
#define cuCtxGetCurrent(context) (*(context) = (CUcontext)1, CUDA_SUCCESS)
#define cuPointerGetAttribute(result, attribute, address) \
  (*(CUdeviceptr *)(result) = (address), CUDA_SUCCESS)
