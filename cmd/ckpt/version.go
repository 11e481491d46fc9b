package main

import (
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// version is set by the linker in release builds.
var version string

func programVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  ckpt version --json",
		Args:    operands,
		RunE: func(*cobra.Command, []string) error {
			platform := runtime.GOOS + "/" + runtime.GOARCH
			result := map[string]string{"version": programVersion(), "go": runtime.Version(), "platform": platform}
			return a.report(result, func(t *table) { t.linef("ckpt %s, %s, %s", programVersion(), runtime.Version(), platform) })
		},
	}
}
