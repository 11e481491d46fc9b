package main

import (
	"flag"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

var (
	recordFlags = flag.Bool("record", false, "add new commands and flags to testdata/flags.txt")

	commandLine  = regexp.MustCompile(`(?m)^[\s$]*ckpt ([a-z]+)(.*)$`)
	flagName     = regexp.MustCompile(`\s--([a-z][a-z-]*)`)
	relativeLink = regexp.MustCompile(`\]\(([^):#]+)(#[^)]*)?\)`)
)

func newRoot() *cobra.Command { return (&app{stdout: io.Discard, stderr: io.Discard}).rootCommand() }

func eachPage(t *testing.T, check func(t *testing.T, name, text string)) {
	pages, err := filepath.Glob("../../docs/*.md")
	require.NoError(t, err)
	for _, name := range append(pages, "../../README.md") {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		t.Run(filepath.Base(name), func(t *testing.T) { check(t, name, string(text)) })
	}
}

func checkCommandLines(t *testing.T, text string) {
	for _, line := range commandLine.FindAllStringSubmatch(strings.ReplaceAll(text, "\\\n", ""), -1) {
		cmd, _, err := newRoot().Find([]string{line[1]})
		if line[1] == "completion" || line[1] == "help" || !assert.NoError(t, err, line[0]) {
			continue
		}
		ours, _, _ := strings.Cut(line[2], " -- ")
		for _, name := range flagName.FindAllStringSubmatch(ours, -1) {
			assert.True(t, name[1] == "help" || cmd.Flag(name[1]) != nil, "no such flag in: %s", line[0])
		}
	}
}

func TestDocsNameRealCommandsAndFiles(t *testing.T) {
	eachPage(t, func(t *testing.T, name, text string) {
		for _, block := range testenv.CodeBlock.FindAllStringSubmatch(text, -1) {
			checkCommandLines(t, block[2])
		}
		for _, link := range relativeLink.FindAllStringSubmatch(testenv.CodeBlock.ReplaceAllString(text, ""), -1) {
			_, err := os.Stat(filepath.Join(filepath.Dir(name), link[1]))
			assert.NoError(t, err)
		}
	})
	manual, err := os.ReadFile("../../docs/cli.md")
	require.NoError(t, err)
	for _, cmd := range newRoot().Commands() {
		assert.NotEmpty(t, cmd.Example, cmd.Name())
		assert.Contains(t, string(manual), "`ckpt "+cmd.Name())
		checkCommandLines(t, cmd.Example)
	}
}

// A page's console blocks run in turn in one new folder, and must print what they
// show, where "..." stands for anything. Its Go programs run there too.
func TestDocsRun(t *testing.T) {
	eachPage(t, func(t *testing.T, _, text string) {
		dir := t.TempDir()
		run := func(args ...string) string {
			cmd := exec.Command(args[0], args[1:]...)
			cmd.Dir = dir
			out, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s\n%s", args, out)
			return string(out)
		}
		for _, block := range testenv.CodeBlock.FindAllStringSubmatch(text, -1) {
			if block[1] == "go" && strings.HasPrefix(block[2], "package main") {
				source, program := filepath.Join(t.TempDir(), "main.go"), filepath.Join(t.TempDir(), "program")
				require.NoError(t, os.WriteFile(source, []byte(block[2]), 0o666))
				out, err := exec.Command("go", "build", "-o", program, source).CombinedOutput()
				require.NoError(t, err, "%s", out)
				run(program)
			}
			if block[1] == "console" {
				for _, step := range strings.Split("\n"+block[2], "\n$ ")[1:] {
					command, shown, _ := strings.Cut(step, "\n")
					pattern := strings.ReplaceAll(regexp.QuoteMeta(strings.Join(strings.Fields(shown), " ")), `\.\.\.`, ".*")
					assert.Regexp(t, "^"+pattern+"$", strings.Join(strings.Fields(run("sh", "-c", command)), " "), command)
				}
			}
		}
	})
}

// Each line of flags.txt is a promise. -record adds lines and never removes one.
func TestCommandsAndFlagsOnlyGrow(t *testing.T) {
	var current []string
	for _, cmd := range newRoot().Commands() {
		current = append(current, cmd.Name())
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) { current = append(current, cmd.Name()+"/"+f.Name) })
	}
	slices.Sort(current)
	data, err := os.ReadFile("testdata/flags.txt")
	require.NoError(t, err)
	require.Subset(t, current, strings.Fields(string(data)), "a command or flag is gone")
	if *recordFlags {
		require.NoError(t, os.WriteFile("testdata/flags.txt", []byte(strings.Join(current, "\n")+"\n"), 0o666))
		return
	}
	require.Subset(t, strings.Fields(string(data)), current, "record new ones with -record")
}
