package hdfs

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// fuzzFile gives read the path of a file with each text. Includes are left out, since
// they could name any file on the machine.
func fuzzFile(f *testing.F, name string, read func(t *testing.T, path string)) {
	path := filepath.Join(f.TempDir(), name)
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(strings.ReplaceAll(text, "\x00", ""), "include") { // UTF-16 too
			return
		}
		require.NoError(t, os.WriteFile(path, []byte(text), 0o666))
		read(t, path)
	})
}

func FuzzHadoopConf(f *testing.F) {
	f.Add(`<?xml version="1.0" encoding="ISO-8859-1"?><configuration><property name="a" value="${b}${env.C:-d}"/>
		<property><name>b</name><value>${a}</value><final>true</final></property></configuration>`)
	fuzzFile(f, "core-site.xml", func(t *testing.T, path string) {
		if _, err := loadConf(filepath.Dir(path)); err != nil {
			require.ErrorContains(t, err, path)
		}
	})
}

func FuzzKerberosConf(f *testing.F) {
	f.Add("[libdefaults]\ndefault_realm = A\npermitted_enctypes = DEFAULT -rc4\nforwardable = on\nticket_lifetime = 1d\n" +
		"[realms]\nA = {\nkdc = 127.0.0.1:88\n}\n[domain_realm]\n.a = A\n")
	fuzzFile(f, "krb5.conf", func(t *testing.T, path string) {
		p, err := loadProfile(path)
		if err != nil {
			require.ErrorContains(t, err, path)
			return
		}
		require.NotPanics(t, func() { _, _ = p.config() })
	})
}
