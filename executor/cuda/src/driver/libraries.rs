//! Finds NVIDIA's libraries, and checks them before cudarc uses them: it panics at a missing library or symbol.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

pub struct Wanted {
    /// As in `libNAME.so`.
    name: &'static str,
    /// Every symbol that is called, separated by white space.
    symbols: &'static str,
    /// Libraries that it opens by name, which the loader would not find in a wheel's folder.
    companions: &'static [&'static str],
    /// The major version in its file's name, unless that is CUDA's own.
    major: Option<i32>,
    wheel: &'static str,
}

pub const NVRTC: Wanted = Wanted {
    name: "nvrtc",
    symbols: "nvrtcVersion nvrtcCreateProgram nvrtcCompileProgram nvrtcDestroyProgram nvrtcGetProgramLogSize
        nvrtcGetProgramLog nvrtcGetCUBINSize nvrtcGetCUBIN",
    companions: &["libnvrtc-builtins.so."],
    major: None,
    wheel: "nvidia-cuda-nvrtc",
};

pub const BLAS: Wanted = Wanted {
    name: "cublasLt",
    symbols: "cublasLtCreate cublasLtDestroy cublasLtMatmul cublasLtMatmulAlgoGetHeuristic cublasLtMatmulDescCreate
        cublasLtMatmulDescSetAttribute cublasLtMatmulDescDestroy cublasLtMatrixLayoutCreate
        cublasLtMatrixLayoutSetAttribute cublasLtMatrixLayoutDestroy cublasLtMatmulPreferenceCreate
        cublasLtMatmulPreferenceSetAttribute cublasLtMatmulPreferenceDestroy",
    companions: &[],
    major: None,
    wheel: "nvidia-cublas",
};

pub const DNN: Wanted = Wanted {
    name: "cudnn",
    symbols: "cudnnGetVersion cudnnCreate cudnnDestroy cudnnSetStream cudnnCreateTensorDescriptor
        cudnnSetTensor4dDescriptor cudnnDestroyTensorDescriptor cudnnCreateFilterDescriptor cudnnSetFilter4dDescriptor
        cudnnDestroyFilterDescriptor cudnnCreateConvolutionDescriptor cudnnSetConvolution2dDescriptor
        cudnnSetConvolutionGroupCount cudnnSetConvolutionMathType cudnnDestroyConvolutionDescriptor
        cudnnGetConvolutionForwardAlgorithm_v7 cudnnGetConvolutionForwardWorkspaceSize cudnnConvolutionForward
        cudnnCreateActivationDescriptor cudnnSetActivationDescriptor cudnnDestroyActivationDescriptor
        cudnnConvolutionBiasActivationForward",
    companions: &["libcudnn_graph.so.", "libcudnn_ops.so.", "libcudnn_cnn.so."],
    major: Some(9),
    wheel: "nvidia-cudnn",
};

/// Its symbols are checked as they are bound.
pub const NCCL: Wanted = Wanted { name: "nccl", symbols: "", companions: &[], major: Some(2), wheel: "nvidia-nccl" };

/// The versions of CUDA whose libraries cudarc looks for, newest first.
pub const CUDA_MAJORS: [i32; 2] = [13, 12];

impl Wanted {
    /// Opens the library from the loader's path, by the names that cudarc will try and in its order.
    /// `Ok(None)` if it is not there.
    fn open_by_name(&self) -> Result<Option<&'static Library>, String> {
        let versioned = self.major.map(|major| format!("lib{}.so.{major}", self.name));
        let mut names = cudarc::get_lib_name_candidates(self.name).into_iter().chain(versioned);
        let Some(library) = names.find_map(|name| open(name).ok()) else { return Ok(None) };
        for name in self.symbols.split_whitespace() {
            // SAFETY: the symbol's address is not used.
            unsafe { symbol::<*const ()>(library, &format!("lib{}.so", self.name), name) }?;
        }
        Ok(Some(library))
    }

    /// Opens the library from the loader's path, or else from a wheel or toolkit that this driver can run.
    pub fn open(&self, driver_major: i32) -> Result<&'static Library, String> {
        if let Some(library) = self.open_by_name()? {
            return Ok(library);
        }
        let usable = CUDA_MAJORS.into_iter().filter(|&major| major <= driver_major);
        let majors = self.major.map_or_else(|| usable.collect(), |major| vec![major]);
        let folders = library_folders(&|name| env::var_os(name));
        let file = |major| format!("lib{}.so.{major}", self.name);
        let mut paths = majors.iter().flat_map(|&major| folders.iter().map(move |folder| folder.join(file(major))));
        if let Some(path) = paths.find(|path| path.is_file()) {
            let beside = children(path.parent().unwrap_or(&path));
            let companions = self.companions.iter().flat_map(|start| beside.iter().filter(|it| is_named(it, start)));
            // Once it is open, the loader knows it by the name that cudarc asks for.
            companions.chain([&path]).try_for_each(|path| open(path).map(drop))?;
            if let Some(library) = self.open_by_name()? {
                return Ok(library);
            }
        }
        let suffix = if driver_major < 13 || self.major.is_some() {
            format!("-cu{}", driver_major.min(13))
        } else {
            String::new()
        };
        Err(format!(
            "{} is neither on LD_LIBRARY_PATH nor in a Python environment; `pip install {}{suffix}` provides it",
            file(majors.first().copied().unwrap_or(driver_major)),
            self.wheel
        ))
    }
}

/// The library stays open for ever, as cudarc keeps pointers into it.
pub fn open(path: impl AsRef<Path>) -> Result<&'static Library, String> {
    let path = path.as_ref();
    // SAFETY: opening runs the library's initialisers. These are NVIDIA's, from places that the operator controls.
    match unsafe { Library::new(path) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => {
            let reason = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            Err(format!("cannot open {}: {reason}", path.display()))
        }
    }
}

/// `file` names the library in the error.
///
/// # Safety
/// `T` must be the symbol's type.
pub unsafe fn symbol<T: Copy>(library: &'static Library, file: &str, name: &str) -> Result<T, String> {
    // SAFETY: the caller vouches for the type, and the library stays open.
    let found = unsafe { library.get::<T>(name.as_bytes()) };
    found.map(|symbol| *symbol).map_err(|_| format!("{file} has no {name}, so it is too old or is not NVIDIA's"))
}

/// The folders of NVIDIA's wheels in each Python environment in sight, the active one first, and then a toolkit's.
fn library_folders(variable: &dyn Fn(&str) -> Option<std::ffi::OsString>) -> Vec<PathBuf> {
    // A relative entry would load code from wherever the server happens to start.
    let paths = |name| -> Vec<PathBuf> {
        variable(name).iter().flat_map(env::split_paths).filter(|path| path.is_absolute()).collect()
    };
    let pythons = paths("PATH").into_iter().filter(|folder| folder.join("python3").exists());
    let prefixes = [paths("VIRTUAL_ENV"), paths("CONDA_PREFIX")].into_iter().flatten();
    let prefixes = prefixes
        .chain(pythons.filter_map(|folder| Some(folder.parent()?.to_owned())))
        .chain(paths("HOME").into_iter().map(|home| home.join(".local")))
        .chain([PathBuf::from("/usr/local")]);
    let versions = prefixes.flat_map(|prefix| children(&prefix.join("lib"))).filter(|it| is_named(it, "python3"));
    let sites = versions.flat_map(|version| ["site-packages", "dist-packages"].map(|site| version.join(site)));
    let wheels = paths("PYTHONPATH").into_iter().chain(sites).flat_map(|site| children(&site.join("nvidia")));
    let toolkits = paths("CUDA_HOME").into_iter().chain([PathBuf::from("/usr/local/cuda")]);
    wheels.map(|wheel| wheel.join("lib")).chain(toolkits.map(|toolkit| toolkit.join("lib64"))).collect()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_active_environment_comes_before_one_on_the_path() {
        let root = tempfile::tempdir().unwrap();
        let wheels =
            ["active/lib/python3.12/site-packages/nvidia/cu13", "other/lib/python3.9/dist-packages/nvidia/cudnn"];
        let wheels = wheels.map(|wheel| root.path().join(wheel).join("lib"));
        wheels.iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
        std::fs::create_dir_all(root.path().join("other/bin/python3")).unwrap();
        let folders = library_folders(&|name| match name {
            "VIRTUAL_ENV" => Some(root.path().join("active").into()),
            "PATH" => Some(root.path().join("other/bin").into()),
            "CUDA_HOME" => Some("relative".into()),
            _ => None,
        });
        assert_eq!(folders[..2], wheels);
        assert!(folders.iter().all(|folder| folder.is_absolute()));
    }

    #[test]
    fn a_missing_library_names_its_wheel() {
        let message = Wanted { name: "millrace-absent", ..BLAS }.open(12).unwrap_err();
        assert!(message.contains("libmillrace-absent.so.12") && message.contains("nvidia-cublas-cu12"), "{message}");
    }

    #[test]
    fn every_foreign_call_is_probed() {
        let probed: Vec<_> = [NVRTC, BLAS, DNN].iter().flat_map(|it| it.symbols.split_whitespace()).collect();
        let mut called = Vec::new();
        let files_of = |path: PathBuf| if path.is_dir() { children(&path) } else { vec![path] };
        for file in children(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/driver")).into_iter().flat_map(files_of) {
            let text = std::fs::read_to_string(file).unwrap();
            let names = text
                .split("sys::")
                .skip(1)
                .filter_map(|rest| rest.split(|c: char| c != '_' && !c.is_alphanumeric()).next());
            let is_type = |name: &str| ["_t", "Context", "Struct"].iter().any(|end| name.ends_with(end));
            let is_library = |name: &str| ["cublas", "cudnn", "nvrtc"].iter().any(|start| name.starts_with(start));
            let is_function = |name: &&str| is_library(name) && !is_type(name);
            called.extend(names.filter(is_function).map(str::to_owned));
        }
        assert_eq!(called.iter().find(|name| !probed.contains(&name.as_str())), None);
        assert_eq!(probed.iter().find(|name| !called.iter().any(|it| it == *name)), None);
    }
}
