// Command ptxgen compiles CUDA C++ to PTX with NVRTC.
//
//	ptxgen TOOLKIT SOURCE.cu OUTPUT.ptx
//
// TOOLKIT is a folder whose lib holds NVRTC 12.0. That version writes PTX ISA
// 8.0, which every driver since CUDA 12.0 accepts.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/ebitengine/purego"
)

// options round every float operation once and exactly, as Go does.
var options = []string{
	"--gpu-architecture=compute_75",
	"--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true",
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "ptxgen:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 3 || args[0] == "" {
		return errors.New("usage: ptxgen TOOLKIT SOURCE.cu OUTPUT.ptx (go generate takes TOOLKIT from CKPT_TEST_CUDA)")
	}
	source, err := os.ReadFile(args[1])
	if err != nil {
		return err
	}
	compiler, err := loadNVRTC(filepath.Join(args[0], "lib", "libnvrtc.so.12"))
	if err != nil {
		return err
	}
	ptx, err := compiler.compile(filepath.Base(args[1]), string(source))
	if err != nil {
		return err
	}
	return os.WriteFile(args[2], ptx, 0o644)
}

// nvrtc holds the library's functions, which return 0 on success.
type nvrtc struct {
	create       func(program *uintptr, source, name string, headers int32, texts, names uintptr) int32
	build        func(program uintptr, count int32, options **byte) int32
	log, ptx     func(program uintptr, text *byte) int32
	logSize      func(program uintptr, size *uint64) int32
	ptxSize      func(program uintptr, size *uint64) int32
	explainError func(code int32) string
}

func loadNVRTC(path string) (*nvrtc, error) {
	// The loader keeps the cause of a failure for the thread that called it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	library, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return nil, err
	}
	var c nvrtc
	purego.RegisterLibFunc(&c.create, library, "nvrtcCreateProgram")
	purego.RegisterLibFunc(&c.build, library, "nvrtcCompileProgram")
	purego.RegisterLibFunc(&c.log, library, "nvrtcGetProgramLog")
	purego.RegisterLibFunc(&c.logSize, library, "nvrtcGetProgramLogSize")
	purego.RegisterLibFunc(&c.ptx, library, "nvrtcGetPTX")
	purego.RegisterLibFunc(&c.ptxSize, library, "nvrtcGetPTXSize")
	purego.RegisterLibFunc(&c.explainError, library, "nvrtcGetErrorString")
	return &c, nil
}

func (c *nvrtc) compile(name, source string) ([]byte, error) {
	var program uintptr
	if code := c.create(&program, source, name, 0, 0, 0); code != 0 {
		return nil, errors.New(c.explainError(code))
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	argv := make([]*byte, len(options))
	for i, option := range options {
		argv[i] = &append([]byte(option), 0)[0]
		pinner.Pin(argv[i])
	}
	if code := c.build(program, int32(len(argv)), &argv[0]); code != 0 {
		log, err := c.text(program, c.logSize, c.log)
		return nil, errors.Join(fmt.Errorf("%s\n%s", c.explainError(code), log), err)
	}
	return c.text(program, c.ptxSize, c.ptx)
}

// text reads a C string that NVRTC hands over in two calls.
func (c *nvrtc) text(program uintptr, size func(uintptr, *uint64) int32, read func(uintptr, *byte) int32) ([]byte, error) {
	var n uint64
	if code := size(program, &n); code != 0 {
		return nil, errors.New(c.explainError(code))
	}
	text := make([]byte, n)
	if code := read(program, &text[0]); code != 0 {
		return nil, errors.New(c.explainError(code))
	}
	return bytes.TrimRight(text, "\x00"), nil
}
