package cuda_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func readPTX(t *testing.T) string {
	ptx, err := os.ReadFile("kernels.ptx")
	require.NoError(t, err)
	return string(ptx)
}

func TestPTXMatchesItsSource(t *testing.T) {
	toolkit, fresh := testenv.Need(t, "CKPT_TEST_CUDA"), filepath.Join(t.TempDir(), "kernels.ptx")
	run(t, exec.Command(testenv.Build(t, "./internal/ptxgen"), toolkit, "kernels.cu", fresh))
	compiled, err := os.ReadFile(fresh)
	require.NoError(t, err)
	require.True(t, string(compiled) == readPTX(t), "kernels.ptx is out of date: run go generate, with NVRTC 12.0.76")
}

func TestPTXAssembles(t *testing.T) {
	ptxas := filepath.Join(testenv.Need(t, "CKPT_TEST_CUDA"), "bin", "ptxas")
	for _, arch := range []string{"sm_75", "sm_80", "sm_90"} {
		run(t, exec.Command(ptxas, "-arch="+arch, "--warn-on-spills", "--warning-as-error", "-o", filepath.Join(t.TempDir(), "cubin"), "kernels.ptx"))
	}
}

// The driver's compiler may fuse a float operation that has no rounding mode.
func TestPTXRoundsEveryOperationExactly(t *testing.T) {
	inexact := regexp.MustCompile(`\b(fma|mad\S*\.f\d\d|(add|sub|mul)\.f\d\d)\b|\.(approx|full|ftz)\b`)
	require.Empty(t, inexact.FindAllString(readPTX(t), -1))
}

var (
	ptxTypes = map[string]string{
		"pred": "bool", "f32": "float", "f64": "double", "s32": "int32_t", "s64": "int64_t",
		"u32": "uint32_t", "b32": "uint32_t", "u64": "uint64_t", "b64": "uint64_t",
	}

	// Instructions that yield a value, without their last type, which is T. U is
	// T made unsigned, so that sums wrap. a, b and c are the source operands.
	ptxValues = map[string]string{
		"mov": "a", "cvta.to.global": "a", "selp": "c ? a : b", "neg": "-a",
		"add": "U(a) + U(b)", "sub": "U(a) - U(b)", "mul.lo": "U(a) * U(b)", "mad.lo": "U(a) * U(b) + U(c)",
		"mul.wide": "widen(a) * widen(b)", "div": "a / b", "rem": "a % b",
		"and": "T(a & b)", "or": "T(a | b)", "xor": "T(a ^ b)", "shl": "a << b", "shr": "a >> b",
		"add.rn": "a + b", "sub.rn": "a - b", "mul.rn": "a * b", "div.rn": "a / b", "sqrt.rn": "std::sqrt(a)",
		"cvt.u32": "uint32_t(a)", "cvt.u64": "uint64_t(a)", "cvt.f64": "double(a)",
		"cvt.rn.f32": "float(a)", "cvt.rn.f64": "double(a)", "cvt.rzi.s64": "int64_t(a)", "cvt.rzi.u32": "uint32_t(a)",
		"setp.eq": "a == b", "setp.lt": "a < b", "setp.le": "a <= b", "setp.gt": "a > b", "setp.ge": "a >= b",
		"setp.ne": "a < b || a > b", "setp.neu": "a != b",
		"setp.ltu": "!(a >= b)", "setp.leu": "!(a > b)", "setp.gtu": "!(a <= b)", "setp.geu": "!(a < b)",
		"ld.param": "a", "ld": "*at<T>(A)", "ld.global": "*at<T>(A)", "ld.global.nc": "*at<T>(A)",
		"atom.global.add": "atomicAdd(at<T>(A), b)", "atom.global.cas": "atomicCAS(at<T>(A), b, c)",
		"atom.global.min": "atomicMin(at<T>(A), b)", "atom.global.max": "atomicMax(at<T>(A), b)",
	}

	ptxEntry       = regexp.MustCompile(`(?s)\.entry (\w+)\((.*?)\)\s*\{(.*?)\n\}`)
	ptxParameter   = regexp.MustCompile(`\.param \.(\w+) (\w+)`)
	ptxRegisters   = regexp.MustCompile(`^\.reg \.\w+\s+%(\w+)<(\d+)>;$`)
	ptxInstruction = regexp.MustCompile(`^(?:@(!?)(%p\d+) )?([\w.]+)\s*(.*);$`)
	ptxRegister    = regexp.MustCompile(`%([a-z]+)(\d+)`)
	ptxFloat       = regexp.MustCompile(`\b0[fd]([0-9A-F]{8,16})\b`)
	ptxArgument    = regexp.MustCompile(`\w+_param_\d+`)
	ptxSpecials    = strings.NewReplacer("%tid", "threadIdx", "%ntid", "blockDim", "%ctaid", "blockIdx", "%nctaid", "gridDim",
		"[", "", "]", "", "{", "", "}", "")
)

// translatePTX turns the kernels' PTX into C++, one statement per instruction,
// so that the stand-in can run what NVRTC made of the source. Every register
// holds raw bits. It knows only the instructions that the kernels need.
func translatePTX(t *testing.T, ptx string) string {
	var out strings.Builder
	out.WriteString("#include \"ptx.h\"\n")
	for _, entry := range ptxEntry.FindAllStringSubmatch(ptx, -1) {
		var parameters []string
		for _, p := range ptxParameter.FindAllStringSubmatch(entry[2], -1) {
			parameters = append(parameters, ptxTypes[p[1]]+" "+p[2])
		}
		fmt.Fprintf(&out, "static void %s(%s) {\n", entry[1], strings.Join(parameters, ", "))
		for line := range strings.Lines(entry[3]) {
			fmt.Fprintln(&out, translateLine(t, strings.TrimSpace(line)))
		}
		out.WriteString("}\n")
	}
	return out.String()
}

func translateLine(t *testing.T, line string) string {
	if line == "" || strings.HasSuffix(line, ":") {
		return line
	} else if strings.HasPrefix(line, ".pragma") {
		return ""
	} else if m := ptxRegisters.FindStringSubmatch(line); m != nil {
		return fmt.Sprintf("uint64_t %s_[%s];", m[1], m[2])
	}
	m := ptxInstruction.FindStringSubmatch(line)
	require.NotNil(t, m, "cannot parse %q", line)
	guard := ""
	if m[2] != "" {
		guard = fmt.Sprintf("if (%s%s) ", m[1], translateOperands(m[2])[0])
	}
	opcode, operands := m[3], append(translateOperands(m[4]), "0", "0", "0")
	switch opcode {
	case "ret":
		return guard + "return;"
	case "bra", "bra.uni":
		return guard + "goto " + operands[0] + ";"
	}
	last := strings.LastIndex(opcode, ".")
	name, cType := opcode[:last], ptxTypes[opcode[last+1:]]
	switch name {
	case "st.global":
		return fmt.Sprintf("%sstore<%s>(%s, %s);", guard, cType, operands[0], operands[1])
	case "ld.global.nc.v2":
		return fmt.Sprintf("%sload_pair<%s>(%s, %s, %s);", guard, cType, operands[0], operands[1], operands[2])
	}
	require.Contains(t, ptxValues, name, "the translator needs to learn %q", line)
	return fmt.Sprintf("%sCOMPUTE(%s, %s, %s, %s, %s, %s)", guard, cType, operands[0], operands[1], operands[2], operands[3], ptxValues[name])
}

func translateOperands(operands string) []string {
	operands = ptxSpecials.Replace(operands)
	operands = ptxRegister.ReplaceAllString(operands, "${1}_[$2]")
	operands = ptxFloat.ReplaceAllString(operands, "0x$1")
	return strings.Split(ptxArgument.ReplaceAllString(operands, "bits($0)"), ", ")
}
