package hdfs

import (
	iofs "io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/hdfstest"
)

// confDir writes a configuration from alternating names and values.
func confDir(t testing.TB, pairs ...string) string {
	properties := map[string]string{"unused": "so that the file has a setting"}
	for i := 0; i < len(pairs); i += 2 {
		properties[pairs[i]] = pairs[i+1]
	}
	dir := t.TempDir()
	hdfstest.WriteConf(t, dir, properties)
	return dir
}

func TestParseURL(t *testing.T) {
	for raw, want := range map[string]string{
		"hdfs://nn:9000/runs/a":    "hdfs://nn:9000/runs/a",
		"HDFS://prod//runs/./a/":   "hdfs://prod/runs/a",
		"hdfs://prod":              "hdfs://prod/",
		"hdfs:///runs":             "hdfs:///runs",
		"hdfs://alice@prod/a b%23": "hdfs://prod/a%20b%23",
	} {
		root, _, err := parseURL(raw)
		require.NoError(t, err, raw)
		require.Equal(t, want, root.String())
	}
	for raw, want := range map[string]string{
		"/runs/secret":              "must look like",
		"hdfs:secret":               "must look like",
		"hdfs://a:secret@nn:port/x": "must look like",
		"hdfs://a:secret@nn/x":      "password",
		"hdfs://nn/x?key=secret":    "no query",
		"hdfs://nn/run#secret":      "%23",
	} {
		_, _, err := parseURL(raw)
		require.ErrorContains(t, err, want, raw)
		require.NotContains(t, err.Error(), "secret")
	}
}

func TestNamenodes(t *testing.T) {
	t.Setenv("SECOND_HOST", "b.invalid")
	dir := confDir(t,
		"fs.defaultFS", "\n  hdfs://${cluster}\n",
		"cluster", "prod",
		"loop", "${loop}${loop}",
		"dfs.nameservices", "prod, archive ,empty",
		"dfs.ha.namenodes.prod", "a, b",
		" dfs.namenode.rpc-address.prod.a ", " a.invalid:9000 ",
		"dfs.namenode.rpc-address.prod.b", "${env.SECOND_HOST}",
		"dfs.namenode.rpc-address.archive", "c.invalid:9000",
	)
	for host, want := range map[string][]string{
		"":            {"a.invalid:9000", "b.invalid:8020"},
		"prod":        {"a.invalid:9000", "b.invalid:8020"},
		"archive":     {"c.invalid:9000"},
		"d.invalid":   {"d.invalid:8020"},
		"d.invalid:1": {"d.invalid:1"},
		"[::1]":       {"[::1]:8020"},
	} {
		s, err := loadSettings(host, Options{ConfDir: dir})
		require.NoError(t, err, host)
		require.Equal(t, want, s.client.Addresses, host)
	}
	_, err := loadSettings("empty", Options{ConfDir: dir})
	require.ErrorContains(t, err, "nameservice empty has no dfs.namenode.rpc-address")
	_, err = loadSettings("", Options{ConfDir: confDir(t, "fs.defaultFS", "s3a://bucket")})
	require.ErrorContains(t, err, "not an hdfs:// URL")
}

func TestEnvironment(t *testing.T) {
	home := t.TempDir()
	hdfstest.WriteConf(t, filepath.Join(home, "etc", "hadoop"), map[string]string{"fs.defaultFS": "hdfs://home:1"})
	t.Setenv("HADOOP_HOME", home)
	t.Setenv("HADOOP_CONF_DIR", "")
	t.Setenv("HADOOP_USER_NAME", "from-env")
	check := func(opts Options, address, user string) {
		s, err := loadSettings("", opts)
		require.NoError(t, err)
		require.Equal(t, []string{address}, s.client.Addresses)
		require.Equal(t, user, s.client.User)
	}
	check(Options{}, "home:1", "from-env")
	t.Setenv("HADOOP_CONF_DIR", confDir(t, "fs.defaultFS", "hdfs://conf:1"))
	check(Options{}, "conf:1", "from-env")
	check(Options{ConfDir: confDir(t, "fs.default.name", "hdfs://option:1"), User: "given"}, "option:1", "given")

	t.Setenv("HADOOP_CONF_DIR", filepath.Join(home, "mistyped"))
	_, err := loadSettings("", Options{})
	require.ErrorContains(t, err, "mistyped has no core-site.xml")
}

func TestConfSavedOnWindows(t *testing.T) {
	dir := t.TempDir()
	text := "\ufeff" + strings.Join([]string{
		`<?xml version="1.0" encoding="UTF-8"?>`, `<!-- cluster -->`, `<configuration><property>`,
		`<name>fs.defaultFS</name><value>`, `hdfs://nn:1`, `</value></property></configuration>`,
	}, "\r\n")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "core-site.xml"), []byte(text), 0o600))
	s, err := loadSettings("", Options{ConfDir: dir})
	require.NoError(t, err)
	require.Equal(t, []string{"nn:1"}, s.client.Addresses)
}

func TestFileDefaults(t *testing.T) {
	for value, want := range map[string]int64{"134217728": 128 << 20, "128m": 128 << 20, "1G": 1 << 30} {
		s, err := loadSettings("nn", Options{ConfDir: confDir(t, "dfs.blocksize", value)})
		require.NoError(t, err)
		require.Equal(t, want, s.blockSize, value)
	}
	for value, want := range map[string]iofs.FileMode{"": 0o022, "077": 0o077, "u=rwx,g=rx,o=": 0o027} {
		s, err := loadSettings("nn", Options{ConfDir: confDir(t, "fs.permissions.umask-mode", value)})
		require.NoError(t, err)
		require.Equal(t, want, s.umask, value)
	}
	for _, bad := range [][2]string{
		{"dfs.blocksize", "0"}, {"dfs.blocksize", "1000"}, {"dfs.blocksize", "big"},
		{"dfs.replication", "-1"}, {"fs.permissions.umask-mode", "089"},
	} {
		_, err := loadSettings("nn", Options{ConfDir: confDir(t, bad[:]...)})
		require.ErrorContains(t, err, bad[0])
	}
}

// These all fail before anything is dialled.
func TestUnusableCredentials(t *testing.T) {
	dir := t.TempDir()
	file := func(name, contents string) string {
		path := filepath.Join(dir, name)
		require.NoError(t, os.WriteFile(path, []byte(contents), 0o600))
		return path
	}
	t.Setenv("KRB5_CONFIG", file("krb5.conf", "[libdefaults]\n"))
	t.Setenv("KRB5_CLIENT_KTNAME", "")
	secure := confDir(t, "hadoop.security.authentication", "Kerberos", "dfs.namenode.kerberos.principal", "nn/_HOST@R")
	for _, test := range []struct {
		opts        Options
		cache, want string
	}{
		{Options{ConfDir: confDir(t), Keytab: "k"}, "", "is not kerberos"},
		{Options{ConfDir: confDir(t, "hadoop.security.authentication", "kerberos")}, "", "no dfs.namenode.kerberos.principal"},
		{Options{ConfDir: secure}, "KEYRING:persistent:0", "of type KEYRING"},
		{Options{ConfDir: secure}, "FILE:" + filepath.Join(dir, "none"), "run kinit"},
		{Options{ConfDir: secure}, file("cut", "\x05\x04\x00\x00"+strings.Repeat("\x00\x00\x7f\x7f", 3)), "incomplete"},
		{Options{ConfDir: secure, Keytab: file("keytab", "\x05\x02\x00\x00\x01\x00secret")}, "", "not a keytab"},
	} {
		t.Setenv("KRB5CCNAME", test.cache)
		_, err := Open(t.Context(), "hdfs://127.0.0.1:0/", test.opts)
		require.ErrorContains(t, err, test.want)
		require.NotContains(t, err.Error(), "secret")
		require.NotErrorIs(t, err, fs.ErrNotExist)
		require.False(t, fs.IsTransient(err))
	}
}
