package hdfs

import (
	"cmp"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/colinmarc/hdfs/v2/hadoopconf"
	"golang.org/x/net/html/charset"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxIncludeDepth ends a cycle of files that include each other.
const maxIncludeDepth = 16

// loadConf reads the configuration in dir, or from the usual places if dir is empty.
// The client's own reader would pass over includes, <final> and variables in silence.
func loadConf(dir string) (hadoopconf.HadoopConf, error) {
	dirs := []string{dir}
	if dir == "" {
		dirs = []string{"/etc/hadoop/conf"}
		if home := os.Getenv("HADOOP_HOME"); home != "" {
			dirs = []string{filepath.Join(home, "etc", "hadoop"), filepath.Join(home, "conf"), dirs[0]}
		}
	}
	p := properties{values: hadoopconf.HadoopConf{}, final: map[string]bool{}}
	for _, dir := range dirs {
		found, err := p.readDir(dir)
		if err != nil || found {
			return p.expanded(), err
		}
	}
	if dir != "" {
		// Falling back to another folder could reach another cluster.
		return nil, fmt.Errorf("%s has no core-site.xml or hdfs-site.xml", dir)
	}
	return p.values, nil
}

// properties are the settings read so far. A later one wins, unless the earlier is final.
type properties struct {
	values hadoopconf.HadoopConf
	final  map[string]bool
}

// An element is a <configuration>, a <property>, or an XInclude with its <fallback>.
type element struct {
	XMLName   xml.Name
	Name      string    `xml:"name"`
	Value     *string   `xml:"value"`
	Final     string    `xml:"final"`
	NameAttr  string    `xml:"name,attr"`
	ValueAttr *string   `xml:"value,attr"`
	FinalAttr string    `xml:"final,attr"`
	Href      string    `xml:"href,attr"`
	Fallback  *element  `xml:"fallback"`
	Children  []element `xml:",any"`
}

func (p properties) readDir(dir string) (found bool, err error) {
	for _, name := range []string{"core-site.xml", "hdfs-site.xml", "mapred-site.xml"} {
		exists, err := p.readFile(filepath.Join(dir, name), 0)
		if err != nil {
			return false, err
		}
		found = found || exists
	}
	return found, nil
}

func (p properties) readFile(path string, depth int) (exists bool, err error) {
	file, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer file.Close()
	decoder := xml.NewDecoder(withoutBOM(file))
	decoder.CharsetReader = func(label string, r io.Reader) (io.Reader, error) {
		if strings.HasPrefix(strings.ToLower(label), "utf-16") {
			return r, nil // decoded already
		}
		return charset.NewReaderLabel(label, r)
	}
	for isFirst := true; ; isFirst = false { // an included file may be a bare run of properties
		var root element
		err := decoder.Decode(&root)
		isEnd := err == io.EOF //nolint:errorlint // a file cut short is a syntax error
		switch {
		case isEnd && isFirst && depth == 0:
			return true, fmt.Errorf("%s has no <configuration>", path)
		case isEnd:
			return true, nil
		case err != nil:
			return true, fmt.Errorf("%s: %w", path, err)
		}
		if err := p.add(root, path, depth); err != nil {
			return true, err
		}
	}
}

// withoutBOM turns text that starts with a byte order mark into plain UTF-8.
func withoutBOM(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

func (p properties) add(e element, path string, depth int) error {
	switch e.XMLName.Local {
	case "property":
		name, value := strings.TrimSpace(cmp.Or(e.Name, e.NameAttr)), cmp.Or(e.Value, e.ValueAttr)
		if value != nil && !p.final[name] {
			p.values[name] = strings.TrimSpace(*value)
			p.final[name] = strings.TrimSpace(cmp.Or(e.Final, e.FinalAttr)) == "true"
		}
	case "include":
		return p.include(e, path, depth)
	case "configuration", "fallback":
		for _, child := range e.Children {
			if err := p.add(child, path, depth); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p properties) include(e element, from string, depth int) error {
	path := strings.TrimPrefix(strings.TrimPrefix(e.Href, "file://"), "file:")
	if depth == maxIncludeDepth || path == "" || strings.Contains(path, "://") {
		return fmt.Errorf("%s: cannot include %q; only local files can be, and not in a cycle", from, e.Href)
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(from), path)
	}
	exists, err := p.readFile(path, depth+1)
	if exists || err != nil {
		return err
	}
	if e.Fallback == nil {
		return fmt.Errorf("%s includes %s, which is missing", from, path)
	}
	return p.add(*e.Fallback, from, depth)
}

var (
	variable    = regexp.MustCompile(`\$\{([^${}\s]+)\}`)
	envVariable = regexp.MustCompile(`^env\.(\w+)(?:(:?-)(.*))?$`)
)

// expanded replaces variables, leaving unknown ones as they are. Like Hadoop it makes
// at most 20 replacements in a value, which ends any cycle.
func (p properties) expanded() hadoopconf.HadoopConf {
	conf := hadoopconf.HadoopConf{}
	for name, value := range p.values {
		for range 20 {
			match := variable.FindStringSubmatch(value)
			if match == nil {
				break
			}
			replacement, ok := p.lookUp(match[1])
			if !ok {
				break
			}
			value = strings.Replace(value, match[0], replacement, 1)
		}
		conf[name] = value
	}
	return conf
}

// lookUp knows properties, user.name, env.NAME, and env.NAME with a default as in a shell.
func (p properties) lookUp(name string) (value string, ok bool) {
	if match := envVariable.FindStringSubmatch(name); match != nil {
		value, ok = os.LookupEnv(match[1])
		if match[2] == ":-" && value == "" || match[2] == "-" && !ok {
			return match[3], true
		}
		return value, ok
	}
	if name == "user.name" {
		if current, err := user.Current(); err == nil {
			return current.Username, true
		}
	}
	value, ok = p.values[name]
	return value, ok
}
