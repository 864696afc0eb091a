<annotation><size><width>32</width><height>32</height></size><object><name>red</name><bndbox><xmin>4</xmin><ymin>6</ymin><xmax>15</xmax><ymax>16</ymax></bndbox></object></annotation>
